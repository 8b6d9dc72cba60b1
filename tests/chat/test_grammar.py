"""Which replies a grammar allows, in the tokens and the formats of real models."""

import json
from functools import cache

import pytest

from etude.chat.grammar import GrammarCompiler
from tests.support.calls import CLOCK, HELLO, TOOLS, WEATHER, hermes, llama
from tests.support.chat_templates import chat_template
from tests.support.constrained import TICKET, with_schema
from tests.support.rendering import query_of, renderer_of

THOUGHT = "<think>\nI should look.\n</think>\n\n"
REPLY = '{"intent": "refund", "note": "é"}'
SCHEMA = with_schema(TICKET)
STRICT = [{"type": "function", "function": WEATHER | {"strict": True}}, TOOLS[1]]
UNIQUE = {"properties": {"n": {"type": "array", "uniqueItems": True}}, "required": ["n"]}
REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
MISTYPED = hermes().replace('"Zürich"', "5")


def clock(arguments="{}"):
    return f'<tool_call>\n{{"name": "clock", "arguments": {arguments}}}\n</tool_call>'


@cache
def tools_of(template):
    chat = chat_template(template)
    return chat, renderer_of(chat), GrammarCompiler(chat)


def allows(template, fields, text, ids=None):
    chat, renderer, grammars = tools_of(template)
    _, reading = renderer.encode_prompt(query_of(HELLO, **fields), 4096)
    matcher = grammars.matcher(grammars.write(reading))
    for token in [*(ids or chat.encode(text)), chat.turn_end]:
        if not matcher.allows(token):
            return False
        matcher.consume(token)
    return True


@pytest.mark.parametrize("template", ["smollm2", "granite", "hermes"])
@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        (SCHEMA, [REPLY], ["Hi", REPLY + " ", REPLY.replace(" ", "  "), '{"intent": "refund"}']),
        ({"response_format": {"type": "json_object"}}, ["{}", '{"a": [1]}'], ["[]", "{} {}"]),
        (REQUIRED, [hermes(), f"{clock()}\n{hermes()}"], ["Hi", "", MISTYPED, f"So {hermes()}"]),
        (REQUIRED | {"tool_name": "clock"}, [clock()], [hermes(), f"{clock()}\n{clock()}"]),
        (REQUIRED | {"parallel_tool_calls": False}, [clock()], [f"{clock()}\n{clock()}"]),
        (REQUIRED | SCHEMA, [hermes()], [REPLY]),
        ({"tools": TOOLS} | SCHEMA, [hermes(), REPLY], ["Hi"]),
        ({"tools": TOOLS, "tool_choice": "none"} | SCHEMA, [REPLY], [hermes()]),
        (
            {"tools": STRICT},
            ["", "a < b <tool", hermes(), f"Looking.\n{hermes()}\n{clock()}"],
            [MISTYPED, f"So {MISTYPED}", hermes().replace("weather", "whether"), "<tool_call>"],
        ),
        (
            REQUIRED | {"tools": [{"function": CLOCK | {"parameters": UNIQUE}}]},
            [clock('{"n": [1]}')],
            [clock()],
        ),
    ],
    ids=range(10),
)
def test_a_reply_is_allowed_only_in_the_form_asked_for(template, fields, good, bad):
    assert [text for text in good + bad if allows(template, fields, text)] == good


def test_calls_without_tags_are_told_from_text_by_their_brace():
    texts = [llama(), f"{llama()}; {llama('Oslo')}", "Hi {", '{"name": "x"}', f" {llama()}"]
    assert [text for text in texts if allows("llama", {"tools": STRICT}, text)] == texts[:3]


def test_a_tag_cannot_be_spelt_out_to_escape_the_grammar():
    chat = chat_template("hermes")
    spelt = [token for piece in ("<tool", MISTYPED[5:-12]) for token in chat.encode(piece)]
    assert not allows("hermes", {"tools": STRICT}, "", spelt)


@pytest.mark.parametrize(
    ("template", "thinking", "good"),
    [
        ("hermes", None, [REPLY, THOUGHT + REPLY]),
        ("hermes", False, [REPLY]),
        ("always_thinks", None, [THOUGHT[8:] + REPLY]),
        ("smollm2", None, [REPLY]),
    ],
)
def test_reasoning_is_free_where_the_template_leaves_room_for_it(template, thinking, good):
    fields = SCHEMA | {"enable_thinking": thinking}
    texts = [REPLY, THOUGHT + REPLY, THOUGHT[8:] + REPLY, THOUGHT + "Hi"]
    assert [text for text in texts if allows(template, fields, text)] == good


def test_a_turn_may_end_with_another_token_than_the_tokenizers_end(monkeypatch):
    chat = chat_template("smollm2")
    monkeypatch.setitem(chat.tokenizer._special_tokens_map, "eos_token", "<|endoftext|>")
    grammars, (_, renderer, _) = GrammarCompiler(chat), tools_of("smollm2")
    _, reading = renderer.encode_prompt(query_of(HELLO, **SCHEMA), 4096)
    matcher = grammars.matcher(grammars.write(reading))
    for token in chat.encode(REPLY):
        matcher.consume(token)
    assert [matcher.forced] == chat.encode("<|im_end|>")


@pytest.mark.parametrize("template", ["smollm2", "in_turns", "granite"])
def test_the_model_is_told_the_schema(template):
    _, renderer, _ = tools_of(template)
    assert json.dumps(TICKET) in renderer.render(query_of(HELLO, **SCHEMA)).text


def test_a_template_with_a_place_for_the_schema_is_given_it_there(monkeypatch):
    chat = chat_template("smollm2")
    source = "{{ 'Format: ' + json_schema if json_schema }}" + chat.source
    monkeypatch.setattr(chat.tokenizer, "chat_template", source)
    renderer = renderer_of(chat)
    told, plain = (renderer.render(query_of(HELLO, **fields)).text for fields in (SCHEMA, {}))
    assert told == f"Format: {json.dumps(TICKET)}{plain}"


def test_a_time_has_no_leap_second():
    fields = with_schema({"type": "string", "format": "date-time"})
    texts = [f'"2016-12-31T23:59:{second}Z"' for second in (59, 60)]
    assert [allows("smollm2", fields, text) for text in texts] == [True, False]
