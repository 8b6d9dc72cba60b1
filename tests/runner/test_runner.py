"""Agents on the official client, through the real gateway, store and sampler."""

import asyncio
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace

import openai
import pytest

import etude
from etude.agents.client import ask, connect
from etude.algorithms.base import TrainingSignal
from etude.schema.errors import UnknownName
from etude.schema.records import Status
from etude.training.samples import merge_calls
from tests.support.stage import HELLO, chat, recording_gateway, run_agent


@pytest.fixture
def run(policy, tmp_path):
    def with_agent(agent, count=1, concurrency=256, **rules):
        with recording_gateway(tmp_path / "store.db", policy, **rules) as store:
            found = run_agent(store, agent, count, concurrency=concurrency)
        return [t.rollout for t in found], [call for t in found for call in t.calls]

    return with_agent


def test_a_call_is_recorded_as_the_client_saw_it(run, policy):
    replies = []

    def agent(llm, task):
        task.clear()
        replies.append(chat(llm, temperature=0.5, top_p=0.9, max_completion_tokens=6, n=1))
        return {"reward": True, "turns": 1}

    [rollout], [call] = run(agent)
    [reply] = replies
    assert (rollout.reward, rollout.metrics, rollout.task) == (1.0, {"turns": 1.0}, {"n": 0})
    assert call.messages == HELLO
    assert call.response == {"role": "assistant", "content": reply.choices[0].message.content}
    assert (
        policy.chat.tokenizer.decode(call.prompt_ids) == "<|im_start|>uhello<|im_end|><|im_start|>a"
    )
    assert reply.usage.completion_tokens == len(call.completion_ids) == len(call.logprobs) <= 6
    assert (call.temperature, call.sampling["top_p"], call.weights_id) == (0.5, 0.9, "base")


def test_a_reply_that_would_tokenize_differently_is_trained_as_sampled(run, policy):
    async def agent(llm):
        async with connect(llm) as client:
            reply = await ask(client, llm, HELLO)
            await ask(client, llm, [*HELLO, {"role": "assistant", "content": reply}, *HELLO])
        return 1.0

    rollouts, calls = run(agent, count=40)
    counts = set()
    for rollout, first, second in zip(rollouts, calls[::2], calls[1::2], strict=True):
        samples = merge_calls(rollout, [first, second], TrainingSignal(1.0))
        trained = [t for s in samples for t, on in zip(s.input_ids, s.loss_mask, strict=True) if on]
        assert trained == first.completion_ids + second.completion_ids
        assert samples[-1].input_ids == second.prompt_ids + second.completion_ids
        counts.add(len(samples))
    assert counts == {1, 2}


def test_an_agents_fixed_seed_does_not_make_a_group_alike(run):
    _, calls = run(lambda llm: chat(llm, seed=1) and 1.0, count=4)
    assert len({tuple(call.completion_ids) for call in calls}) == 4


def test_a_greedy_call_is_not_trainable(run):
    _, [call] = run(lambda llm: chat(llm, temperature=0) and 1.0)
    assert not call.trainable


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"temperature": -1}, "temperature"),
        ({"messages": []}, "messages"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_in_openais_shape(run, options, param):
    refusals = []

    def agent(llm):
        try:
            chat(llm, **options)
        except openai.BadRequestError as error:
            refusals.append((error.param, error.type))

    assert run(agent)[1] == []
    assert refusals == [(param, "invalid_request_error")]


def test_a_wrong_key_is_refused_and_the_right_one_is_never_stored(run, tmp_path):
    keys = []

    def agent(llm):
        keys.append(llm.api_key)
        with pytest.raises(openai.AuthenticationError):
            chat(replace(llm, api_key="wrong"))
        raise RuntimeError(f"leaked {llm.api_key}")

    [rollout], _ = run(agent, max_attempts=1)
    assert rollout.error.startswith("RuntimeError: leaked [secret] (agent, line ")
    assert keys[0].encode() not in (tmp_path / "store.db").read_bytes()


def test_calls_bypass_a_proxy_in_the_environment(run, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    [rollout], _ = run(lambda llm: chat(llm) and 1.0)
    assert rollout.status is Status.SUCCEEDED


def test_a_prompt_that_is_too_long_is_the_apis_error_and_a_scored_status(run):
    codes = []

    def agent(llm):
        try:
            chat(llm, [{"role": "user", "content": "x" * 64}])
        except openai.BadRequestError as error:
            codes.append(error.code)
            raise RuntimeError("a framework's own wrapper") from None

    [rollout], _ = run(agent)
    assert (rollout.status, rollout.reward, rollout.attempts) == (Status.CONTEXT_EXCEEDED, -1, 1)
    assert codes == ["context_length_exceeded"]


def test_the_policys_failure_is_scored_and_the_infrastructures_is_retried(run):
    tries = []

    def agent(task):
        tries.append(task["n"])
        if task["n"] == 0:
            raise etude.PolicyFailure("an illegal move")
        if task["n"] == 1 or tries.count(2) == 1:
            raise OSError("the sandbox crashed")
        return 1.0

    rollouts, _ = run(agent, count=3, concurrency=1)
    assert [(r.status, r.reward, r.attempts) for r in rollouts] == [
        (Status.FAILED, -1.0, 1),
        (Status.ERRORED, None, 3),
        (Status.SUCCEEDED, 1.0, 2),
    ]
    assert rollouts[2].error is None


def test_a_broken_sampler_is_not_scored_even_if_the_agent_hides_it(run, policy):
    policy.sampler.close()

    def agent(llm):
        try:
            chat(llm)
        except openai.InternalServerError:
            return 0.0

    [rollout], _ = run(agent)
    assert (rollout.status, rollout.reward) == (Status.ERRORED, None)


def test_no_reward_is_never_zero(run):
    results = [None, float("nan"), float("inf"), "1.0", {"score": 1}]
    rollouts, _ = run(lambda task: results[task["n"]], count=5)
    assert [r.reward for r in rollouts] == [None] * 5
    assert [r.status for r in rollouts] == [Status.SUCCEEDED] * 3 + [Status.ERRORED] * 2


def test_a_hung_async_agent_is_stopped_at_its_deadline(run):
    stopped = []

    async def agent(task):
        try:
            await asyncio.sleep(3600 * task["n"])
        except asyncio.CancelledError:
            stopped.append(task["n"])
            raise
        return 1.0

    rollouts, _ = run(agent, count=2, timeout_seconds=0.5, max_attempts=2)
    assert [r.status for r in rollouts] == [Status.SUCCEEDED, Status.TIMED_OUT]
    assert stopped == [1, 1]


def test_a_hung_sync_agent_that_will_not_stop_loses_its_key_and_its_late_result(run):
    replaced, refused = threading.Event(), threading.Event()

    def agent(llm):
        if "/attempts/1/" not in llm.base_url:
            replaced.set()
            return float(refused.wait(60))
        with suppress(BaseException):
            while True:
                time.sleep(0.01)
        replaced.wait(60)
        with pytest.raises(openai.AuthenticationError):
            chat(llm)
        refused.set()
        return 99.0

    [rollout], calls = run(agent, timeout_seconds=1, max_attempts=20)
    assert (rollout.reward, calls) == (1.0, [])


def test_a_wrong_signature_is_refused_where_it_is_written():
    with pytest.raises(UnknownName, match=r"'self'.*training_rollout"):
        etude.rollout(lambda self, llm: 0)


def test_a_parameter_that_the_task_lacks_is_an_error_with_the_nearest_name(run):
    [rollout], _ = run(lambda tsk, llm: 0, max_attempts=1)
    assert rollout.status is Status.ERRORED
    assert "'tsk'" in rollout.error and "'task'" in rollout.error


async def awaits_what_it_cancelled():
    subtask = asyncio.create_task(asyncio.sleep(9))
    subtask.cancel()
    await subtask


@pytest.mark.parametrize(
    "agent", [awaits_what_it_cancelled, lambda: next(iter(())), lambda: sys.exit(1)]
)
def test_exceptions_that_asyncio_treats_specially_are_errors_like_any_other(run, agent):
    [rollout], _ = run(agent, timeout_seconds=20, max_attempts=1)
    assert rollout.status is Status.ERRORED
