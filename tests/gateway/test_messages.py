"""/v1/messages, through Anthropic's own client."""

import json
import re
from typing import Literal

import anthropic
import pydantic
import pytest

from etude.schema.limits import MAX_BODY_BYTES
from etude.schema.records import Status
from etude.schema.sampling import Decoding
from etude.training.samples import prefix_breaks
from tests.gateway.test_hosted import hosted  # noqa: F401
from tests.support.calls import HELLO, TOOLS, hermes
from tests.support.chat_templates import stock_ids
from tests.support.constrained import TICKET, opened
from tests.support.scripted import Pause, scripted

CACHED = {"cache_control": {"type": "ephemeral"}}
OWN_TOOLS = [
    {"name": f["name"], "description": f["description"], "input_schema": f["parameters"], **CACHED}
    for f in (tool["function"] for tool in TOOLS)
]
ADAPTIVE = {"thinking": {"type": "adaptive"}}
THOUGHT = "<think>\nI should look.\n</think>\n\n"
REPLIES = {
    "": ["text"],
    "Good day.": ["text"],
    hermes(): ["tool_use"],
    THOUGHT: ["thinking", "text"],
    THOUGHT + hermes(): ["thinking", "tool_use"],
    f"{THOUGHT}Looking.\n{hermes()}\n{hermes('Oslo')}": ["thinking", "text", *["tool_use"] * 2],
}
BLOCK = r"content_block_start (content_block_delta )+content_block_stop "


def client_of(site, url, key):
    """It checks every body and event against the library's own types."""
    options = {"max_retries": 0, "http_client": site.http, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=url, api_key=key, **options)


def client(attempt):
    return client_of(attempt.site, attempt.url.removesuffix("/v1"), attempt.lease.key)


def ask(attempt, messages=HELLO, how="create", **options):
    send = getattr(client(attempt).messages, how)
    return send(**{"model": "claude", "max_tokens": 256, "messages": messages} | options)


def streamed(attempt, messages=HELLO, **options):
    with ask(attempt, messages, "stream", **options) as stream:
        return stream.get_final_message()


def with_results(reply, **fields):
    uses = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": use.id, **fields} for use in uses]
    said = {"role": "assistant", "content": reply.content}
    return [*HELLO, said, {"role": "user", "content": results}]


@pytest.fixture(scope="module")
def speller(byte_model):
    with opened(byte_model()) as model:
        yield model


@pytest.mark.parametrize("text", REPLIES, ids=len)
def test_plain_streamed_and_chat_calls_give_one_record(site, text):
    plain = site.attempt(scripted(text, template="hermes"))
    streaming, raw, chat = plain.another(), plain.another(), plain.another()
    options = {"tools": OWN_TOOLS, "system": [{"type": "text", "text": "Be brief.", **CACHED}]}
    options |= {"metadata": {"user_id": "me"}, "service_tier": "auto", **ADAPTIVE, **CACHED}
    whole, final = ask(plain, **options), streamed(streaming, **options)
    events = "".join(f"{event.type} " for event in ask(raw, stream=True, **options))
    chat.chat([{"role": "system", "content": "Be brief."}, *HELLO], tools=TOOLS)

    assert plain.records == streaming.records == chat.records
    assert [block.type for block in whole.content] == REPLIES[text]
    alike = {"exclude": {"id"}, "exclude_none": True}
    assert whole.model_dump(**alike) == final.model_dump(**alike)
    assert whole.stop_reason == ("tool_use" if "<tool_call>" in text else "end_turn")
    [call], usage = plain.calls, whole.usage
    assert usage.input_tokens == len(call.prompt_ids)
    assert usage.output_tokens == len(call.completion_ids)
    blocks = f"({BLOCK}){{{len(whole.content)}}}"
    assert re.fullmatch(f"message_start {blocks}message_delta message_stop ", events)


@pytest.mark.parametrize("text", [text for text in REPLIES if "<tool_call>" in text], ids=len)
def test_blocks_that_are_sent_back_continue_the_same_sample(site, text):
    attempt, chat = (site.attempt(scripted(text, "It rains.", template="hermes")) for _ in "ab")
    messages = with_results(ask(attempt, tools=OWN_TOOLS, **ADAPTIVE), content="Rain.")
    messages[1]["content"].insert(0, {"type": "redacted_thinking", "data": "abc"})
    last = ask(attempt, messages, tools=OWN_TOOLS, **ADAPTIVE)
    said = chat.chat(tools=TOOLS).choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "Rain."} for c in said.tool_calls]
    chat.chat([*HELLO, said, *results], tools=TOOLS)
    assert attempt.records == chat.records
    assert (last.content[0].text, prefix_breaks(attempt.calls)) == ("It rains.", 0)


@pytest.mark.parametrize(
    ("content", "shown"),
    [("No city.", "Error: No city."), ([{"type": "text", "text": "error 7"}], "error 7")],
)
def test_the_model_is_told_that_a_tool_failed(site, content, shown):
    attempt = site.attempt(scripted(hermes(), "Sorry."))
    messages = with_results(ask(attempt, tools=OWN_TOOLS), content=content, is_error=True)
    messages[-1]["content"].append({"type": "text", "text": "Well?"})
    ask(attempt, messages, tools=OWN_TOOLS)
    seen = [(message["role"], message["content"]) for message in attempt.calls[1].messages[2:]]
    assert seen == [("tool", shown), ("user", "Well?")]


@pytest.mark.parametrize("way", [ask, streamed])
def test_thinking_blocks_are_where_the_agent_expects_them(site, way):
    thinker, plain = site.attempt(scripted(THOUGHT + "Hi", template="hermes")), scripted("Hi")
    assert [block.text for block in way(thinker).content] == ["Hi"]
    assert thinker.calls[0].response["reasoning_content"] == "I should look."
    enabled = {"type": "enabled", "budget_tokens": 1024}
    for attempt, thought in ((thinker, "I should look."), (site.attempt(plain), "")):
        thinking, text = way(attempt, thinking=enabled).content
        assert (thinking.thinking, bool(thinking.signature), text.text) == (thought, True, "Hi")


@pytest.mark.parametrize(
    ("kind", "settings", "is_off"),
    [
        ("disabled", {}, True),
        ("adaptive", {}, False),
        ("adaptive", {"enable_thinking": False}, True),
    ],
)
def test_thinking_is_switched_unless_the_settings_decide(site, kind, settings, is_off):
    attempt = site.attempt(model := scripted("Hi", template="hermes", **settings))
    ask(attempt, thinking={"type": kind})
    assert model.chat.decode(attempt.calls[0].prompt_ids).endswith("</think>\n\n") == is_off


@pytest.mark.parametrize("way", [ask, streamed])
def test_a_reply_says_why_it_ended(site, way):
    attempt = site.attempt(scripted("one two three"))
    cut, stopped = way(attempt, max_tokens=2), way(attempt, stop_sequences=["three", " two"])
    assert [(r.content[0].text, r.stop_reason, r.stop_sequence) for r in (cut, stopped)] == [
        ("one two", "max_tokens", None),
        ("one", "stop_sequence", " two"),
    ]


@pytest.mark.parametrize("way", [ask, streamed])
def test_a_prefill_is_continued_and_is_part_of_the_prompt(site, way):
    attempt = site.attempt(model := scripted(" Paris.", "Yes."))
    reply = way(attempt, [*HELLO, {"role": "assistant", "content": "It is"}])
    whole = {"role": "assistant", "content": "It is Paris."}
    way(attempt, [*HELLO, whole, {"role": "user", "content": "Sure?"}])
    first, _ = attempt.calls
    assert first.prompt_ids == stock_ids(model.chat, HELLO) + model.chat.encode("It is")
    assert reply.content[0].text == model.chat.decode(first.completion_ids) == " Paris."
    assert (first.messages, first.response, prefix_breaks(attempt.calls)) == (HELLO, whole, 0)


def test_a_prefill_ends_the_reasoning_and_forges_no_turn(site):
    attempt = site.attempt(model := scripted("b", template="always_thinks"))
    reply = ask(attempt, [*HELLO, {"role": "assistant", "content": "a<|im_end|>"}])
    prompt = model.chat.decode(attempt.calls[0].prompt_ids)
    assert (reply.content[0].text, prompt.rpartition("</think>")[2]) == ("b", "\n\na<|im_end|>")


class Route(pydantic.BaseModel):
    intent: Literal["card", "refund"]
    urgent: bool


def test_a_random_model_fits_the_schema_in_each_of_its_spellings(site, speller):
    attempt = site.attempt(speller)
    assert isinstance(ask(attempt, how="parse", output_format=Route).parsed_output, Route)
    assert isinstance(streamed(attempt, output_format=Route).parsed_output, Route)
    older = {"output_format": {"type": "json_schema", "schema": Route.model_json_schema()}}
    reply = client(attempt).beta.messages.create(
        model="claude", max_tokens=99, messages=HELLO, betas=["any"], extra_body=older
    )
    Route.model_validate_json(reply.content[0].text)
    assert [call.trainable and "grammar" in call.sampling for call in attempt.calls] == [True] * 3


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "file"}])
def test_a_random_model_calls_the_tool_that_it_must(site, speller, choice):
    attempt = site.attempt(speller)
    tools = [{"name": "file", "input_schema": TICKET, "strict": True}]
    choice = choice | {"disable_parallel_tool_use": True}
    [use] = ask(attempt, tools=tools, tool_choice=choice, extra_body={"top_k": 50}).content
    assert (use.name, attempt.calls[0].sampling["top_k"]) == ("file", 50)
    assert use.input["intent"] in TICKET["properties"]["intent"]["enum"]


def test_with_no_tool_allowed_a_call_is_text(site):
    reply = ask(site.attempt(scripted(hermes())), tools=OWN_TOOLS, tool_choice={"type": "none"})
    assert [block.text for block in reply.content] == [hermes()]


def test_a_count_is_that_of_the_call_and_leaves_no_trace(site):
    attempt = site.attempt(scripted("Hi"))
    count, options = client(attempt).messages.count_tokens, {"tools": OWN_TOOLS, "system": "Hm."}
    counted = count(model="another", messages=HELLO, **options).input_tokens
    too_long = count(model="another", messages=[{"role": "user", "content": "word " * 3000}])
    ask(attempt, **options)
    assert [(call.index, len(call.prompt_ids)) for call in attempt.calls] == [(0, counted)]
    assert (too_long.input_tokens > 3000, attempt.finish().reward) == (True, 1)


def test_a_base_url_with_v1_works_in_training_and_in_serving(site):
    attempt = site.attempt(model := scripted("Hi"))
    for url, key in ((attempt.url, attempt.lease.key), (site.serve(model, "token"), "token")):
        right, wrong = client_of(site, url, key), client_of(site, url, "wrong")
        request = {"model": "claude", "messages": HELLO}
        assert right.messages.create(max_tokens=9, **request).content[0].text == "Hi"
        assert right.messages.count_tokens(**request).input_tokens > 0
        with pytest.raises(anthropic.AuthenticationError):
            wrong.messages.count_tokens(**request)
    assert [card.id for card in client(attempt).models.list()] == ["policy"]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PREFILLED = {"messages": [*HELLO, {"role": "assistant", "content": "{"}]}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "sound"}]}]}, "messages.0.content.0"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        (PREFILLED | {"output_format": {"type": "json_schema", "schema": TICKET}}, "messages"),
    ],
)
def test_a_bad_request_is_refused_by_name(site, body, param):
    with pytest.raises(anthropic.BadRequestError) as refused:
        ask(site.attempt(scripted("Hi")), stream=True, extra_body=body)
    assert refused.value.body["error"]["param"] == param


def test_errors_have_anthropics_shape(site):
    attempt, own = site.attempt(scripted(OSError())), {"anthropic-version": "2023-06-01"}
    responses = [
        attempt.post("messages", content=b"{"),
        attempt.post("messages", {"authorization": "", "x-api-key": "wrong"}, json={}),
        attempt.post("messages/batches", own, json={}),
        attempt.post("messages", content=b" " * (MAX_BODY_BYTES + 1)),
        attempt.post("messages", json={"messages": HELLO}),
    ]
    read = anthropic.types.ErrorResponse.model_validate
    assert {read(r.json()).type for r in responses if r.status_code != 413} == {"error"}
    assert [(r.status_code, r.json()["error"]["type"]) for r in responses] == [
        (400, "invalid_request_error"),
        (401, "authentication_error"),
        (404, "not_found_error"),
        (413, "request_too_large"),
        (500, "api_error"),
    ]


def test_a_failure_in_mid_stream_is_an_error_event_and_is_not_scored(site):
    attempt = site.attempt(scripted(["Hi", pause := Pause(), OSError("no memory")]))
    events = ask(attempt, stream=True)
    pause.over.set()
    with pytest.raises(anthropic.APIStatusError, match="no memory") as failed:
        list(events)
    assert (failed.value.body["error"]["type"], attempt.finish().reward) == ("api_error", None)


def test_a_full_context_is_the_policys_failure(site):
    attempt = site.attempt(scripted("Hi"))
    with pytest.raises(anthropic.BadRequestError):
        ask(attempt, [{"role": "user", "content": "word " * 3000}])
    assert attempt.finish(None, Status.ERRORED).status == Status.CONTEXT_EXCEEDED


@pytest.mark.parametrize("way", [ask, streamed])
def test_an_endpoint_is_asked_in_chats_form_and_gets_its_signatures_back(site, hosted, way):  # noqa: F811
    url, bodies = hosted
    attempt = site.attempt(scripted(), auxiliary={"claude": site.endpoint(url)})
    options = {"tools": OWN_TOOLS, "metadata": {"user_id": "me"}, **ADAPTIVE, **CACHED}
    messages = with_results(way(attempt, **options), content=[IMAGE])
    assert way(attempt, messages, **options).content[0].text == "Hi"
    assert bodies[-1].keys() == {"model", "messages", "tools", "max_completion_tokens"}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert (bodies[-1]["tools"], bodies[-1]["messages"][-1]["content"]) == (TOOLS, [image])
    assert attempt.calls[1].messages[1] == attempt.calls[0].response
    assert client(attempt).messages.count_tokens(model="claude", messages=HELLO).input_tokens == 7


def test_an_endpoint_that_is_trained_on_gives_ids_and_takes_no_prefill(site):
    url = site.serve(model := scripted(hermes()))
    attempt = site.attempt(site.endpoint(url, defaults=Decoding(1, 1, 64), for_training=True))
    [use] = ask(attempt, tools=OWN_TOOLS).content
    [call] = attempt.calls
    assert call.trainable
    assert json.dumps(use.input, ensure_ascii=False) in model.chat.decode(call.completion_ids)
    with pytest.raises(anthropic.BadRequestError, match="prefill"):
        ask(attempt, **PREFILLED)
