"""A gateway in front of an endpoint: Etude's own server, or a mock where it must misbehave."""

import json
import socket

import anyio
import openai
import pytest
import torch
from fastapi import Response

from etude.schema.errors import EtudeError
from etude.schema.records import Status
from etude.schema.sampling import Decoding
from etude.training.samples import prefix_breaks
from etude.utils.http import new_app
from tests.support.calls import HELLO, TOOLS, hermes, uses
from tests.support.chat_templates import stock_ids
from tests.support.reference import reply_logprobs, stock_model
from tests.support.scripted import scripted

KEY = "sk-0123456789abcdef"
TRAINING = {"defaults": Decoding(0.8, 0.9, 64), "for_training": True}


def answer(content="Hi"):
    choice = {"message": {"content": content}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    return Response(
        json.dumps({"choices": [choice], "usage": usage}), 200, None, "application/json"
    )


def error(status, message="no", headers=None, **fields):
    body = json.dumps({"error": {"message": message, **fields}})
    return Response(body, status, headers, "application/json")


@pytest.fixture
def mock(site):
    """A function from the responses to give, to an address and the requests that it gets."""

    def serve(*responses):
        app, requests = new_app(), []

        async def respond(request):
            requests.append((await request.json(), request.headers))
            return responses[min(len(requests), len(responses)) - 1]

        app.add_route("/chat/completions", respond, ["POST"])
        return site.mount(app), requests

    return serve


@torch.no_grad()
def test_ids_and_logprobs_arrive_as_they_were_sampled(site, tiny, tiny_model):
    endpoint = site.endpoint(site.serve(tiny, KEY), KEY, **TRAINING)
    attempt, stock = site.attempt(endpoint), stock_model(tiny_model())
    attempt.chat(n=2, max_tokens=12)
    attempt.streamed_chat(max_tokens=12, stop="a")
    attempt.client.responses.create(model="policy", input="hello", max_output_tokens=12)
    attempt.post("completions", json={"prompt": [2, 3], "max_tokens": 12})
    calls = attempt.calls
    assert [call.prompt_ids for call in calls] == [*[stock_ids(tiny.chat, HELLO)] * 4, [2, 3]]
    assert calls[0].completion_ids != calls[1].completion_ids
    for call in calls:
        expected = reply_logprobs(stock, call.prompt_ids, call.completion_ids, 0.8, 0.9)
        assert call.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        assert (call.trainable, call.temperature, call.sampling["top_p"]) == (True, 0.8, 0.9)


def test_reasoning_and_calls_pass_both_ways_and_merge(site):
    text = f"<think>\nHm.\n</think>\n\n{hermes()}"
    remote = scripted(text, "It rains.", template="hermes")
    attempt = site.attempt(site.endpoint(site.serve(remote), **TRAINING))
    message = attempt.streamed_chat(tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain."}
    attempt.chat([*HELLO, message, result], tools=TOOLS)
    first, _ = calls = attempt.calls
    assert first.completion_ids == remote.sampler.completions[0].result().token_ids
    assert uses(first.response["tool_calls"]) == [("weather", {"city": "Zürich"})]
    assert (first.response["reasoning_content"], prefix_breaks(calls)) == ("Hm.", 0)


def test_a_full_context_is_the_policys_failure_but_not_an_auxiliary_models(site, tiny):
    endpoint = site.endpoint(site.serve(tiny))
    policy = site.attempt(endpoint, auxiliary={"judge": endpoint})
    judge = policy.another()
    for attempt, name in ((policy, "policy"), (judge, "judge")):
        with pytest.raises(openai.BadRequestError) as refusal:
            attempt.chat([{"role": "user", "content": "x" * 99}], model=name)
        assert refusal.value.code == "context_length_exceeded"
    assert [each.finish(None, Status.ERRORED).reward for each in (policy, judge)] == [-1.0, None]


def test_a_reply_without_ids_is_counted_but_not_trainable(site, mock):
    attempt = site.attempt(site.endpoint(mock(answer())[0], **TRAINING))
    assert attempt.chat().usage.total_tokens == 9
    assert [(call.trainable, call.prompt_tokens) for call in attempt.calls] == [(False, 7)]


def test_other_parameters_are_passed_on_unless_replies_are_trained_on(site, mock):
    url, requests = mock(answer())
    attempt = site.attempt(site.endpoint(url, **TRAINING), auxiliary={"judge": site.endpoint(url)})
    for options in ({"presence_penalty": 1}, {"tools": TOOLS, "tool_choice": "required"}):
        with pytest.raises(openai.BadRequestError) as refusal:
            attempt.chat(**options)
        assert refusal.value.code == "unsupported_parameter"
        assert refusal.value.param == [*options][-1]
        attempt.chat(model="judge", seed=7, **options)
        assert requests.pop()[0] == {"model": "remote", "messages": HELLO, "seed": 7, **options}


def test_an_endpoint_gets_its_own_key_and_no_other(site, mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-the-environment-1")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer sk-of-a-header-1")
    url, requests = mock(answer())
    for key in (None, KEY):
        site.attempt(site.endpoint(url, key)).chat()
    assert [h["authorization"] for _, h in requests] == ["Bearer none", f"Bearer {KEY}"]


def test_a_status_is_not_passed_on_as_an_errors_code(site, mock):
    attempt = site.attempt(site.endpoint(mock(error(400, code=400))[0]))
    with pytest.raises(openai.BadRequestError) as refusal:
        attempt.chat()
    assert refusal.value.code == "invalid_value"


def test_a_key_that_an_endpoint_repeats_is_masked(site, mock):
    url, _ = mock(answer(KEY), error(401, f"{KEY} is wrong"))
    attempt = site.attempt(site.endpoint(url, KEY))
    attempt.chat()
    with pytest.raises(openai.InternalServerError, match=r"\[secret\] is wrong"):
        attempt.chat()
    attempt.finish()
    assert KEY not in repr(attempt.transcript)


def test_retries_wait_as_long_as_the_endpoint_asks(site, mock, monkeypatch):
    waits = []

    async def note(seconds):
        waits.append(seconds)

    monkeypatch.setattr(anyio, "sleep", note)
    busy = [error(status, headers={"retry-after": s}) for status, s in ((429, "7"), (503, "11"))]
    url, requests = mock(*busy, answer())
    attempt = site.attempt(site.endpoint(url, retries=2))
    attempt.chat()
    assert waits == pytest.approx([7, 11], abs=1)
    assert (len(requests), len(attempt.calls), attempt.finish().reward) == (3, 1, 1.0)


def test_the_agents_client_does_not_multiply_the_retries(site, mock):
    url, requests = mock(error(500, headers={"retry-after-ms": "1"}))
    attempt = site.attempt(site.endpoint(url, retries=2))
    with pytest.raises(openai.InternalServerError):
        attempt.client.with_options(max_retries=2).responses.create(model="m", input="hello")
    assert len(requests) == 3


@pytest.mark.parametrize(
    "response",
    [error(503), error(429), error(404), error(200), Response("<html>"), answer("\ud83e")],
    ids=["down", "busy", "no such model", "no choices", "no JSON", "half a character"],
)
@pytest.mark.parametrize("name", ["policy", "judge"])
def test_an_outage_is_never_scored_even_if_the_agent_hides_it(site, mock, response, name):
    endpoint = site.endpoint(mock(response)[0])
    attempt = site.attempt(endpoint, auxiliary={"judge": endpoint})
    with pytest.raises(openai.InternalServerError) as failure:
        attempt.chat(model=name, stream=True)
    assert (failure.value.status_code, failure.value.code) == (502, "endpoint_error")
    assert (attempt.calls, attempt.finish(0.0).reward) == ([], None)


def test_a_call_that_a_full_disk_lost_is_never_scored(site, mock, monkeypatch, caplog):
    def failing_once(operation):
        def fail(*_):
            monkeypatch.setattr(site.store, operation.__name__, operation)
            raise EtudeError("the disk is full.")

        monkeypatch.setattr(site.store, operation.__name__, fail)

    attempt = site.attempt(site.endpoint(mock(answer())[0]))
    failing_once(site.store.add_calls)
    failing_once(site.store.add_fault)
    with pytest.raises(openai.InternalServerError, match="the disk is full"):
        attempt.chat()
    assert attempt.finish(0.0).reward is None
    assert "Traceback" not in caplog.text


def test_an_endpoint_that_does_not_listen_is_an_outage(site):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        attempt = site.attempt(site.endpoint(f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"))
        with pytest.raises(openai.InternalServerError, match="Connection error") as failure:
            attempt.chat()
    assert failure.value.code == "endpoint_error"
    assert attempt.finish(0.0).reward is None


def test_the_newer_name_of_the_limit_is_used_once_the_older_is_refused(site, mock):
    url, requests = mock(error(400, code="unsupported_parameter", param="max_tokens"), answer())
    attempt = site.attempt(site.endpoint(url))
    attempt.chat(max_tokens=5)
    attempt.chat(max_tokens=6)
    assert [body.get("max_completion_tokens") for body, _ in requests] == [None, 5, 6]


@pytest.mark.parametrize("is_named", [False, True])
def test_headers_for_openai_go_to_no_other_endpoint(site, mock, monkeypatch, is_named):
    url, requests = mock(answer())
    monkeypatch.setenv("OPENAI_BASE_URL", url if is_named else "http://127.0.0.1:1/v1")
    monkeypatch.setenv("OPENAI_ORG_ID", "ours")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "ours")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Proxy-Key: ours\r\n authorization : ours")
    site.attempt(site.endpoint(url, KEY)).chat()
    [(_, headers)] = requests
    assert list(headers.values()).count("ours") == 3 * is_named
    assert headers["authorization"] == f"Bearer {KEY}"
