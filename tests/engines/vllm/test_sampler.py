"""Many calls at once, and what a healthy server cannot be made to do for a recording."""

import itertools
import json
import threading
from contextlib import ExitStack, closing, contextmanager

import pytest

from etude.engines.vllm.sampler import PrefixRouter, VllmSampler
from etude.engines.vllm.server import ServerError, VllmServer
from etude.schema.sampling import Decoding
from tests.engines.vllm.http_server import answering, event

TWO_TOKENS = Decoding(1, 1, max_tokens=2)
KEY = "key-0123456789"


@contextmanager
def sampling(answer, timeout=60, retries=1):
    with answering(lambda request, _: answer(request["body"])) as server:
        servers = [VllmServer(server.base_url, KEY, timeout, retries)]
        with closing(VllmSampler(servers, "base", 10**9, [1])) as sampler:
            yield sampler, server


def test_hundreds_of_calls_are_in_flight_together():
    everyone = threading.Barrier(300)

    def answer(body):
        everyone.wait(60)
        return 200, [event(body["prompt"]), event([1])]

    with sampling(answer) as (sampler, _):
        futures = [sampler.submit([2 + number], TWO_TOKENS) for number in range(300)]
        assert [f.result().token_ids for f in futures] == [[2 + n, 1] for n in range(300)]


def test_a_listener_that_has_heard_enough_hangs_up():
    with sampling(lambda _: (200, itertools.repeat(event([5, 6, 7])))) as (sampler, server):
        future = sampler.submit([2], Decoding(1, 1, 10**8), lambda token: token.id == 6)
        assert (future.result().token_ids, future.result().finish_reason) == ([5, 6], "stop")
        assert server.hung_up.wait(60)


def test_closing_hangs_up_and_fails_the_calls():
    heard = threading.Event()
    with sampling(lambda _: (200, itertools.repeat(event([5])))) as (sampler, server):
        running = sampler.submit([2], Decoding(1, 1, 10**8), lambda _: heard.set())
        assert heard.wait(60)
        sampler.close()
        for future in (running, sampler.submit([2], TWO_TOKENS)):
            assert "closed" in str(future.exception())
        assert server.hung_up.wait(60)


def test_a_busy_server_is_asked_again_up_to_the_limit():
    answers = iter([(503, []), (200, [event([5, 6])]), (429, []), (503, ["busy"])])
    with sampling(lambda _: next(answers)) as (sampler, _):
        assert sampler.submit([2], TWO_TOKENS).result().token_ids == [5, 6]
        with pytest.raises(ServerError, match="status 503: busy"):
            sampler.submit([2], TWO_TOKENS).result()


def test_a_queue_that_is_found_full_within_the_stream_is_asked_again():
    full = f"data: {json.dumps({'error': {'message': 'full', 'code': 503}})}\n\n"
    answers = iter([(200, [full]), (200, [event([5, 6])])])
    with sampling(lambda _: next(answers)) as (sampler, _):
        assert sampler.submit([2], TWO_TOKENS).result().token_ids == [5, 6]


@pytest.mark.parametrize(
    ("chunks", "problem"),
    [
        ([event([5]), "data: [DONE]\n\n"], "before its last token"),
        ([f"data: {json.dumps({'error': {'message': f'died {KEY}'}})}\n\n"], r"died \[secret\]"),
        (['data: {"choices": [{"text": "hi", "token_ids": null}]}\n\n'], "no token ids"),
        (['data: {"choices": [{"token_ids": [5], "logprobs": null}]}\n\n'], "log-probabilities"),
        ([event([5], logprob=float("nan"))], "no probability"),
        ([event([5], logprob=-9999.0)], "no probability"),
    ],
)
def test_a_spoilt_reply_fails_and_is_not_asked_for_again(chunks, problem):
    asked = []
    with sampling(lambda body: asked.append(body) or (200, chunks)) as (sampler, _):
        with pytest.raises(ServerError, match=problem):
            sampler.submit([2], TWO_TOKENS).result()
        assert len(asked) == 1


def test_a_silent_server_times_out():
    over = threading.Event()
    with sampling(lambda _: over.wait(60) and (200, []), timeout=0.05, retries=0) as (sampler, _):
        error = sampler.submit([2], TWO_TOKENS).exception()
        over.set()
    assert "sampler.timeout_seconds" in str(error)


def test_a_call_that_cannot_fit_is_refused():
    with sampling(None) as (sampler, _), pytest.raises(ValueError, match="must fit"):
        sampler.submit([2], Decoding(1, 1, 10**9))


def test_groups_and_their_later_turns_stay_together_and_tasks_spread():
    router, system = PrefixRouter(4), list(range(100))
    with ExitStack() as running:

        def send(*tail):
            return running.enter_context(router.replica_for([*system, *tail]))

        homes = {task: {send(task) for _ in range(8)} for task in range(8)}
        for task, home in reversed(homes.items()):
            assert home == {send(task, member, 7) for member in range(8)}
    assert sorted(replica for [replica] in homes.values()) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_one_prompt_for_all_tasks_still_uses_every_replica():
    router = PrefixRouter(4)
    with ExitStack() as running:
        chosen = [running.enter_context(router.replica_for([1, 2, 3])) for _ in range(256)]
    assert min(chosen.count(replica) for replica in range(4)) >= 24
