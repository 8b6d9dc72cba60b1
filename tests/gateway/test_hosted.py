"""A gateway in front of a mock that is as particular as GPT, Claude and Gemini are."""

import json

import openai
import pytest
from fastapi.responses import JSONResponse

from etude.config.sampling import (
    CollectSettings,
    DecodingSettings,
    EndpointSettings,
    EvaluateSettings,
)
from etude.engines.openai.backend import probe
from etude.schema.errors import WrongServer
from etude.utils.http import new_app
from tests.support.calls import HELLO, TOOLS, WEATHER

SIGNED = {"extra_content": {"google": {"thought_signature": "c2lnbg=="}}}
DETAILS = {"reasoning_details": [{"type": "reasoning.encrypted", "data": "abc"}]}
CACHED = {"cache_control": {"type": "ephemeral"}}


def objection(body):
    if body.get("temperature", 1) != 1:
        return "temperature", "Only the default (1) value is supported."
    if {"temperature", "top_p"} <= body.keys():
        return None, "`temperature` and `top_p` cannot both be specified for this model."
    if "max_tokens" in body:
        return None, "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    if body.get("max_completion_tokens", 0) > 8192:
        return "max_completion_tokens", "It is too large."
    for message in body["messages"]:
        for call in message.get("tool_calls", []):
            if not (call.items() >= SIGNED.items() and message.items() >= DETAILS.items()):
                return None, "Function call is missing a thought_signature."
    return None


@pytest.fixture
def hosted(site):
    """Its address, and the bodies that it gets."""
    app, bodies = new_app(), []

    async def respond(request):
        bodies.append(body := await request.json())
        if found := objection(body):
            return JSONResponse({"error": {"param": found[0], "message": found[1]}}, 400)
        message = {"role": "assistant", "content": "Hi", "annotations": []}
        if body.get("tools") and body["messages"][-1]["role"] == "user":
            function = {"name": "weather", "arguments": "{}"}
            call = {"id": "a", "type": "function", "function": function, **SIGNED}
            message = {"role": "assistant", "tool_calls": [call], **DETAILS}
        choice = {"message": message, "finish_reason": "stop", "filters": {"hate": False}}
        usage = {"prompt_tokens": 7, "completion_tokens": 2, "cost": 0.5}
        return JSONResponse({"choices": [choice], "usage": usage, "citations": ["a book"]})

    app.add_route("/chat/completions", respond, ["POST"])
    return site.mount(app), bodies


def as_planned(section):
    """As a stage reads it from its plan."""
    saved = json.dumps(section.model_dump(include=set(DecodingSettings.model_fields)))
    return DecodingSettings.model_validate(json.loads(saved))


def settings_in(body):
    return {name: value for name, value in body.items() if name not in ("model", "messages")}


@pytest.mark.parametrize(
    ("section", "asked", "sent"),
    [
        (EvaluateSettings(), {}, {}),
        (CollectSettings(temperature=None), {}, {}),
        (CollectSettings(temperature=1), {}, {"temperature": 1}),
        (EvaluateSettings(top_p=0.9), {"top_p": 0.5}, {"top_p": 0.5}),
        (EvaluateSettings(), {"top_p": 0}, {"top_p": 0}),
        (EvaluateSettings(), {"max_completion_tokens": 9}, {"max_completion_tokens": 9}),
    ],
)
def test_an_endpoint_is_sent_only_what_the_agent_or_the_user_set(
    site, hosted, section, asked, sent
):
    url, bodies = hosted
    site.attempt(site.endpoint(url, defaults=as_planned(section).decoding)).chat(**asked)
    assert list(map(settings_in, bodies)) == [sent]


def test_a_model_here_keeps_the_defaults_that_an_endpoint_is_spared():
    decodings = [as_planned(kind()).decoding for kind in (CollectSettings, EvaluateSettings)]
    assert [(d.temperature, d.top_p, d.max_tokens) for d in decodings] == [(1, 1, 256), (0, 1, 256)]


def test_an_endpoint_that_is_trained_on_is_left_nothing_to_choose(site, tiny):
    defaults = as_planned(CollectSettings()).decoding
    attempt = site.attempt(site.endpoint(site.serve(tiny), defaults=defaults, for_training=True))
    attempt.chat()
    attempt.chat(top_p=0)
    assert [(c.trainable, c.temperature, c.sampling["top_p"]) for c in attempt.calls] == [
        (True, 1, 1),
        (False, 0, 1),
    ]


def test_the_probe_fares_as_the_real_calls_do(site, hosted):
    url, bodies = hosted
    endpoint = EndpointSettings(base_url=url, model="m")
    probe(endpoint, [as_planned(EvaluateSettings())])
    probe(endpoint, [as_planned(EvaluateSettings(max_tokens=99))])
    sent = [{}, {"max_tokens": 99}, {"max_completion_tokens": 99}]
    assert list(map(settings_in, bodies)) == sent
    with pytest.raises(WrongServer, match=r"temperature: 0\.0.*`evaluate`"):
        probe(endpoint, [as_planned(EvaluateSettings(temperature=0))])


def test_a_refusal_of_the_users_setting_is_never_scored(site, hosted):
    mine = site.attempt(site.endpoint(hosted[0], defaults=EvaluateSettings(top_p=0.9).decoding))
    agents = mine.another()
    with pytest.raises(openai.InternalServerError, match="top_p"):
        mine.chat(temperature=1)
    with pytest.raises(openai.BadRequestError):
        agents.chat(temperature=0)
    assert [attempt.finish(0.0).reward for attempt in (mine, agents)] == [None, 0]


def test_the_users_limit_is_blamed_under_its_newer_name_too(site, hosted):
    defaults = EvaluateSettings(max_tokens=9000).decoding
    attempt = site.attempt(site.endpoint(hosted[0], defaults=defaults))
    with pytest.raises(openai.InternalServerError, match="max_tokens: 9000"):
        attempt.chat()
    assert attempt.finish(0.0).reward is None


def test_unknown_fields_of_a_request_are_passed_on(site, hosted):
    url, bodies = hosted
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief.", **CACHED}]},
        {"role": "user", "content": "hello", **CACHED},
    ]
    tools = [{"type": "function", "function": WEATHER | {"examples": [1]}, **CACHED}]
    others = {"web_search_options": {}, "user": "me", "repetition_penalty": 1, "tools": tools}
    others["chat_template_kwargs"] = {"enable_thinking": False, "effort": "low"}
    site.attempt(site.endpoint(url)).chat(messages, extra_body=others)
    assert bodies == [{"model": "remote", "messages": messages, **others}]


@pytest.mark.parametrize("way", ["chat", "streamed_chat"])
def test_unknown_fields_of_a_reply_go_to_the_agent_and_back(site, hosted, way):
    attempt = site.attempt(site.endpoint(hosted[0]))
    reply = getattr(attempt, way)(tools=TOOLS)
    result = {"role": "tool", "tool_call_id": "a", "content": "Rain."}
    last = attempt.chat([*HELLO, reply.choices[0].message, result], tools=TOOLS)
    assert (last.citations, last.choices[0].filters) == (["a book"], {"hate": False})
    assert reply.usage.cost == 0.5
    # The record has the one form, in which a reply comes back as it was given.
    first, second = attempt.calls
    assert second.messages == [*HELLO, first.response, result]


@pytest.mark.parametrize("stream", [False, True])
def test_unknown_fields_go_both_ways_through_the_responses_api(site, hosted, stream):
    url, bodies = hosted
    attempt, tools = site.attempt(site.endpoint(url)), [{"type": "function", **WEATHER}]
    client = attempt.client.copy(_extra_kwargs={"_strict_response_validation": False})
    reply = client.responses.create(model="m", input=HELLO, tools=tools, stream=stream)
    items = (
        [e.item for e in reply if e.type.endswith("output_item.done")] if stream else reply.output
    )
    result = {"type": "function_call_output", "call_id": "a", "output": "Rain."}
    form = {"name": "answer", "schema": {"type": "object"}}
    options = {"reasoning": {"effort": "low"}, "text": {"format": {"type": "json_schema", **form}}}
    last = client.responses.create(
        model="m", input=[*HELLO, *items, result], extra_body={"top_k": 5}, **options
    )
    assert (last.output_text, last.citations) == ("Hi", ["a book"])
    assert settings_in(bodies[-1]) == {
        "top_k": 5,
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": form},
    }
    assert attempt.calls[1].messages[1] == attempt.calls[0].response
