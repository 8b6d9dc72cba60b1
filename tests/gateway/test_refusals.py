"""Keys, sizes and bad requests."""

import http.client
from urllib.parse import urlsplit

import openai
import pytest

from etude.schema.limits import MAX_BODY_BYTES
from etude.schema.records import Status
from tests.support.calls import HELLO, TOOLS, WEATHER
from tests.support.scripted import Pause, scripted

PATHS = ["chat/completions", "completions", "responses", "rewards", "traces"]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
BAD_SCHEMA = WEATHER | {"strict": True, "parameters": {"type": "thing"}}


@pytest.fixture
def attempt(site):
    return site.attempt(scripted("Hi"))


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["code"]


@pytest.mark.parametrize("path", PATHS)
def test_only_the_key_of_the_running_attempt_is_accepted(attempt, path):
    other = attempt.another()
    for header in ("", "Bearer wrong", attempt.lease.key, f"Bearer {other.lease.key}"):
        response = attempt.post(path, {"authorization": header}, json={})
        assert refusal(response) == (401, "invalid_api_key")
    assert attempt.post(path, json={}).status_code != 401
    attempt.finish()
    assert refusal(attempt.post(path, json={})) == (401, "invalid_api_key")


def test_a_reply_to_an_attempt_that_was_cancelled_meanwhile_is_not_recorded(site):
    attempt = site.attempt(scripted(["Hi", pause := Pause()]))
    stream = attempt.chat(stream=True)
    site.store.cancel([attempt.lease.rollout_id], attempt.queue)
    pause.over.set()
    with pytest.raises(openai.APIError) as refused:
        list(stream)
    assert (refused.value.code, attempt.calls) == ("invalid_api_key", [])


@pytest.mark.parametrize("path", PATHS)
def test_a_declared_size_over_the_limit_is_refused_before_the_body_is_sent(attempt, path):
    address = urlsplit(f"{attempt.url}/{path}")
    connection = http.client.HTTPConnection(address.netloc)
    headers = {"authorization": f"Bearer {attempt.lease.key}", "content-length": MAX_BODY_BYTES + 1}
    connection.request("POST", address.path, headers=headers)
    assert connection.getresponse().status == 413
    connection.close()


def test_an_oversized_body_is_refused_whole_or_in_chunks(attempt):
    chunks = [b" " * 2**20] * (MAX_BODY_BYTES // 2**20 + 1)
    for content in (b"".join(chunks), iter(chunks)):
        response = attempt.post("chat/completions", content=content)
        assert refusal(response) == (413, "request_too_large")
    assert attempt.chat().choices[0].message.content == "Hi"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"\xff", b'{"seed": NaN}', b'{"user": "\\ud83d"}', b"[" * 10**5], ids=len
)
def test_a_body_that_is_not_json_is_refused(attempt, body):
    assert refusal(attempt.post("chat/completions", content=body)) == (400, "invalid_json")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages"),
        ({"n": 0}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"top_p": 1.5}, "top_p"),
        ({"stop": [1]}, "stop.0"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"logit_bias": {"99999999": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "custom"}]}, "tools.0.type"),
        ({"tools": [{"type": "function", "function": BAD_SCHEMA}]}, "tools.0.function"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, None),
        ({"enable_thinking": True}, "enable_thinking"),
        ({"chat_template_kwargs": {"date": "today"}}, "chat_template_kwargs.date"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_refused_by_name(attempt, body, param):
    with pytest.raises(openai.BadRequestError) as refused:
        attempt.chat(extra_body=body)
    assert (refused.value.param, refused.value.code) == (param or "tool_choice", "invalid_value")


@pytest.mark.parametrize(
    ("name", "value"),
    [("functions", [WEATHER]), ("modalities", ["audio"]), ("web_search_options", {"a": 1})],
)
def test_an_unsupported_parameter_is_refused_even_in_a_stream(attempt, name, value):
    with pytest.raises(openai.BadRequestError) as refused:
        attempt.chat(stream=True, extra_body={name: value})
    assert (refused.value.param, refused.value.code) == (name, "unsupported_parameter")
    assert (attempt.calls, attempt.finish().reward) == ([], 1.0)


def test_parameters_that_change_nothing_are_accepted(attempt):
    neutral = {"frequency_penalty": 0.0, "logit_bias": {}, "response_format": {"type": "text"}}
    vendors = {"reasoning_effort": "low", "service_tier": "flex", "verbosity": "low", "store": True}
    attempt.chat(user="me", **vendors, stop=None, tools=[], audio=None, **neutral)
    assert len(attempt.calls) == 1


def test_an_unknown_path_or_method_is_refused_in_openais_shape(attempt):
    assert refusal(attempt.post("embeddings", json={})) == (404, "unknown_url")
    assert refusal(attempt.post("models", json={})) == (405, "unknown_url")


def test_a_prompt_that_is_too_long_is_scored_only_if_the_agent_stops_there(attempt):
    coping = attempt.another()
    for each in (attempt, coping):
        with pytest.raises(openai.BadRequestError) as refused:
            each.chat([{"role": "user", "content": "word " * 3000}], stream=True)
        assert refused.value.code == "context_length_exceeded"
    coping.chat(HELLO)
    stopped = attempt.finish(None, Status.ERRORED)
    assert (stopped.status, stopped.reward) == (Status.CONTEXT_EXCEEDED, -1.0)
    assert coping.finish(None, Status.ERRORED).reward is None
