"""/v1/responses, through the official client."""

from typing import Literal

import openai
import pydantic
import pytest

from etude.training.samples import prefix_breaks
from tests.support.calls import HELLO, TOOLS, hermes
from tests.support.constrained import opened
from tests.support.scripted import Pause, scripted

FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
THOUGHT = "<think>\nI should look.\n</think>\n\n"
REPLIES = {
    "": ["message"],
    "Good day.": ["message"],
    hermes(): ["function_call"],
    THOUGHT: ["reasoning", "message"],
    THOUGHT + hermes(): ["reasoning", "function_call"],
    f"{THOUGHT}Looking.\n{hermes()}\n{hermes('Oslo')}": [
        *("reasoning", "message", "function_call", "function_call")
    ],
}


def respond(attempt, given="hello", **options):
    return attempt.client.responses.create(model="policy", input=given, **options)


@pytest.mark.parametrize("text", REPLIES, ids=len)
def test_plain_streamed_and_chat_calls_give_one_record(site, text):
    plain = site.attempt(scripted(text, template="hermes"))
    streamed, chat = plain.another(), plain.another()
    whole = respond(plain, tools=FLAT_TOOLS)
    with streamed.client.responses.stream(model="m", input=HELLO, tools=FLAT_TOOLS) as stream:
        events, final = list(stream), stream.get_final_response()
    chat.chat(tools=TOOLS)

    assert plain.records == streamed.records == chat.records
    assert [i.type for i in whole.output] == [i.type for i in final.output] == REPLIES[text]
    assert whole.usage == final.usage
    assert whole.usage.output_tokens == len(plain.calls[0].completion_ids)
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == final.output_text == whole.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [(e.type, e.output_index) for e in events if ".output_item." in e.type] == [
        (f"response.output_item.{step}", index)
        for index in range(len(whole.output))
        for step in ("added", "done")
    ]


@pytest.mark.parametrize("text", [text for text in REPLIES if "<tool_call>" in text], ids=len)
def test_output_items_that_are_sent_back_continue_the_same_sample(site, text):
    attempt = site.attempt(scripted(text, "It rains.", template="hermes"))
    output = respond(attempt, instructions="Be brief.", tools=FLAT_TOOLS).output
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "Rain."}
        for item in output
        if item.type == "function_call"
    ]
    given = [*HELLO, *output, *results]
    last = respond(attempt, given, instructions="Be brief.", tools=FLAT_TOOLS)
    first, second = attempt.calls
    assert second.messages[:3] == [*first.messages, first.response]
    assert (last.output_text, prefix_breaks(attempt.calls)) == ("It rains.", 0)


def test_a_named_tool_is_called(site):
    attempt = site.attempt(
        scripted('<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>')
    )
    choice = {"type": "function", "name": "clock"}
    [item] = respond(attempt, tools=FLAT_TOOLS, tool_choice=choice).output
    assert (item.name, item.arguments) == ("clock", "{}")


def test_a_reply_that_is_cut_is_incomplete(site):
    attempt = site.attempt(scripted("one two three"))
    *_, last = respond(attempt, max_output_tokens=2, stream=True)
    for response in (respond(attempt, max_output_tokens=2), last.response):
        assert (response.status, response.output_text) == ("incomplete", "one two")
        assert response.incomplete_details.reason == "max_output_tokens"


def test_logprobs_come_when_they_are_included(site, tiny):
    attempt = site.attempt(tiny)
    options = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    *_, last = respond(attempt, stream=True, **options)
    responses = [last.response, respond(attempt, **options)]
    for response, call in zip(responses, attempt.calls, strict=True):
        details = response.output[0].content[0].logprobs
        assert [detail.logprob for detail in details] == call.logprobs[: len(details)]
        assert {len(detail.top_logprobs) for detail in details} == {2}


def test_options_that_are_sent_empty_are_accepted(site):
    empty = {"reasoning": {"effort": None, "summary": None}, "text": {}, "include": []}
    response = respond(site.attempt(scripted("Hi")), store=False, truncation="disabled", **empty)
    assert response.output_text == "Hi"


def test_options_that_only_a_vendor_can_act_on_change_nothing(site):
    plain = site.attempt(scripted("Hi"))
    options = {"reasoning": {"effort": "high", "summary": "auto"}, "text": {"verbosity": "low"}}
    options |= {"include": ["reasoning.encrypted_content"], "truncation": "auto", "store": True}
    respond(particular := plain.another(), max_tool_calls=3, **options)
    respond(plain)
    assert particular.records == plain.records


class Route(pydantic.BaseModel):
    intent: Literal["card", "refund"]
    urgent: bool


def test_a_random_model_fits_the_format_of_the_text(site, byte_model):
    with opened(byte_model()) as model:
        attempt = site.attempt(model)
        request = {"model": "policy", "input": "hello", "text_format": Route}
        whole = attempt.client.responses.parse(**request)
        with attempt.client.responses.stream(**request) as stream:
            final = stream.get_final_response()
        any_object = respond(attempt, text={"format": {"type": "json_object"}})
    assert {type(whole.output_parsed), type(final.output_parsed)} == {Route}
    assert (any_object.output_text[0], whole.text.format.name) == ("{", "Route")
    assert [call.trainable and "grammar" in call.sampling for call in attempt.calls] == [True] * 3


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"given": []}, "input"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"given": [{"type": "web_search_call", "id": "ws_1"}]}, "input.0"),
    ],
    ids=str,
)
def test_what_is_malformed_or_needs_a_vendor_is_refused(site, options, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        respond(site.attempt(scripted("Hi")), **options)
    assert refusal.value.param == param


def test_a_failure_in_mid_stream_ends_it_as_failed(site):
    attempt = site.attempt(scripted(["Hi", pause := Pause(), OSError("no memory")]))
    events = respond(attempt, stream=True)
    pause.over.set()
    *_, last = events
    assert (last.type, attempt.finish().reward) == ("response.failed", None)
    assert "no memory" in last.response.error.message
