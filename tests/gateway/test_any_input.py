"""Requests that are huge or odd. None stops the server, and none is the server's own fault."""

import copy
import json
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from etude.schema.tables import CALLS, SPANS
from tests.support.calls import HELLO, WEATHER, hermes, used
from tests.support.scripted import PATIENCE, scripted

LONG = "many words " * 200_000
STRICT = WEATHER | {"strict": True}
SAMPLING = {"temperature": 0.5, "top_p": 0.5, "seed": 1, "stop": ["zz"], "stream": False}
PART = {"type": "text", "text": "hello"}
VALUE = {"kvlistValue": {"values": [{"key": "n", "value": {"intValue": "1"}}]}}
SPAN = {"name": "s", "spanId": "0a", "parentSpanId": "0b", "status": {"code": 2, "message": "m"}}
SPAN |= {"startTimeUnixNano": "1", "endTimeUnixNano": 2}
BODIES = {
    "chat/completions": {
        **SAMPLING,
        "model": "m",
        "messages": [{"role": "system", "content": [PART], "name": "n"}, *HELLO, *used("Oslo")],
        "tools": [{"type": "function", "function": STRICT}],
        "tool_choice": "auto",
        "chat_template_kwargs": {},
        "stream_options": {"include_usage": True},
        **{"n": 1, "max_tokens": 40, "logprobs": True, "top_logprobs": 1, "metadata": {"a": "b"}},
    },
    "completions": {**SAMPLING, "prompt": [[2, 3]], "n": 1, "max_tokens": 2, "logprobs": 1},
    "responses": {
        **SAMPLING,
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "user", "content": [PART]},
            {"type": "reasoning", "summary": [{"text": "Hm."}]},
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "Rain."},
            {"type": "reasoning", "id": "rs_1", "summary": []},
        ],
        "tools": [{"type": "function", **STRICT}],
        "reasoning": {"effort": None},
        "text": {"format": {"type": "text"}},
        **{"max_output_tokens": 40, "include": [], "top_logprobs": 1},
        **{"previous_response_id": None, "store": True},
    },
    "messages": {
        **SAMPLING,
        "system": [PART],
        "messages": [
            {"role": "user", "content": "hello"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                    {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
                    | {"call_fields": {"function": {}}, "message_fields": {"name": "n"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "a",
                        "content": [PART],
                        "is_error": True,
                    },
                    {"type": "document", "source": {"type": "text", "data": "Rain."}},
                ],
            },
            {"role": "assistant", "content": "So"},
        ],
        "tools": [{"name": "weather", "input_schema": WEATHER["parameters"], "strict": True}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled"},
        **{"max_tokens": 40, "stop_sequences": ["zz"], "output_config": {"format": None}},
    },
    "traces": {
        "resourceSpans": [
            {"scopeSpans": [{"spans": [SPAN | {"attributes": [{"key": "k", "value": VALUE}]}]}]}
        ]
    },
    "rewards": {"reward": 1},
}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


ODD = [
    *(None, True, -1, 0, 2**63, 10**400, 1e308, 1e-320, float("nan")),
    *("", " ", "\ud83d", "\x00", "\ufdd0", "<|im_end|>", "{{ x }}", "required", "assistant"),
    *(json.dumps({"\udc00": "\ud83d"}), '{"a": NaN}', "[1]", "9" * 5000, json.dumps(nested(900))),
    *([], [None], [[]], [{}], [""], {}, {"type": {}}, nested(55), nested(600)),
    *({"$ref": "#/required"}, {"$ref": "#"}, {"pattern": "a{99999999999}"}, {"$id": "//["}),
]


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def with_value(body, path, value):
    if not path:
        return value
    body = copy.copy(body)
    body[path[0]] = with_value(body[path[0]], path[1:], value)
    return body


@pytest.mark.parametrize("path", BODIES)
def test_no_value_in_any_place_is_the_servers_fault(site, path, tmp_path):
    attempt, body = site.attempt(scripted(hermes(), template="hermes")), BODIES[path]
    assert attempt.post(path, json=body).status_code == 200
    cases = [(place, value) for place in places(body) for value in ODD]
    if not os.environ.get("ETUDE_TEST_EVERY_VALUE"):
        cases = random.Random(0).sample(cases, min(len(cases), 150))
    for place, value in cases:
        response = attempt.post(
            path,
            content=json.dumps(with_value(body, place, value)),
            headers={"content-type": "application/json"},
        )
        assert response.status_code in (200, 400), (place, response.text)
    assert attempt.finish().reward == 1
    CALLS.write(tmp_path / "calls", attempt.calls)
    SPANS.write(tmp_path / "spans", attempt.transcript.spans)


@pytest.mark.parametrize(("digits", "status"), [(30, 401), (5000, 414)])
def test_an_attempt_that_cannot_exist_is_refused(site, digits, status):
    origin = site.attempt(scripted("Hi")).origin
    url = f"{origin}/rollouts/r/attempts/{'9' * digits}/v1/chat/completions"
    assert site.http.post(url, json={}).status_code == status


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"messages": [{"role": "user", "content": LONG}], "n": 128}),
        ("chat/completions", {"messages": HELLO * 3000}),
        ("chat/completions", {"messages": HELLO * 60_000}),
        ("responses", {"input": LONG}),
        ("responses", {"input": "x", "tools": [{"type": "function", "name": LONG}]}),
        ("completions", {"prompt": LONG}),
        ("completions", {"prompt": [5] * 100_000}),
    ],
    ids=["message", "messages", "too many to read", "input", "tools", "text", "ids"],
)
def test_what_cannot_fit_is_refused_with_little_of_it_tokenized(site, monkeypatch, path, body):
    model, sizes = scripted("Hi"), [0]
    encode = model.chat.encode
    monkeypatch.setattr(
        model.chat, "encode", lambda text, **how: sizes.append(len(text)) or encode(text, **how)
    )
    response = site.http.post(f"{site.serve(model)}/{path}", json=body)
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert max(sizes) < len(LONG) / 50


def test_a_long_prompt_that_just_fits_has_the_ids_of_the_whole_text(site, monkeypatch):
    text, chat = "uncharacteristically " * 5000, scripted().chat
    ids = chat.tokenizer.encode(text, verbose=False)
    monkeypatch.setattr("tests.support.scripted.ScriptedSampler.max_model_len", len(ids) + 1)
    attempt = site.attempt(scripted("Hi"))
    attempt.post("completions", json={"prompt": text})
    assert [call.prompt_ids for call in attempt.calls] == [ids]


def test_health_answers_while_a_prompt_is_tokenized(site, monkeypatch):
    model, begun, over = scripted("Hi"), threading.Event(), threading.Event()
    encode, url = model.chat.encode, site.serve(model)

    def slowly(text, **how):
        begun.set()
        assert over.wait(PATIENCE)
        return encode(text, **how)

    monkeypatch.setattr(model.chat, "encode", slowly)
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(site.http.post, f"{url}/responses", json={"input": "hello"})
        assert begun.wait(PATIENCE)
        assert site.http.get(url.removesuffix("v1") + "health").is_success
        over.set()
        assert asking.result().is_success
