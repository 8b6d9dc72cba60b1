"""What a chat template would leave out of a file's turn is written another way, or refused."""

import copy

import pytest

from etude.chat.omissions import WholeTurnWriter
from etude.chat.renderer import Refused, Renderer
from etude.chat.turns import TurnWriter
from etude.schema.queries import tool_call
from tests.support.chat_templates import chat_template

ASK, REPLY = {"role": "user", "content": "Add."}, {"role": "assistant", "content": "5"}
CALLS = {"tool_calls": [tool_call("abcdefghi", "add", '{"a": 2}')]}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
THOUGHT = "<think>\nTwo and three.\n</think>\n\n5"


def written(chat, messages, reply, tools=(), thinking=None):
    end, renderer = chat.tokenizer.eos_token_id, Renderer(chat)
    writer = TurnWriter(chat, renderer, thinking, end, {end})
    prompt, said = WholeTurnWriter(writer, chat, renderer, thinking).ids(messages, [*tools], reply)
    return chat.decode(prompt + said)


@pytest.mark.parametrize(
    "template", ["smollm2", "smollm3", "in_turns", "qwen3", "llama3_1", "phi4"]
)
def test_system_tools_calls_and_results_reach_any_template(template):
    rule, result = {"role": "system", "content": "Be exact."}, {"role": "tool", "content": "five"}
    messages = [rule, ASK, REPLY | CALLS | {"content": None}, result | {"name": "add"}]
    text = written(chat_template(template), messages, REPLY, [TOOL])
    assert all(part in text for part in ("Be exact.", "Adds.", '{"a": 2}', "five"))


@pytest.mark.parametrize("template", ["smollm3", "qwen3", "always_thinks"])
@pytest.mark.parametrize("more", [{"reasoning_content": "Two and three."}, {"content": THOUGHT}])
def test_reasoning_is_written_once(template, more):
    text = written(chat_template(template), [ASK], REPLY | more).partition("Add.")[2]
    assert (text.endswith(THOUGHT), text.count("<think>")) == (True, 1)


@pytest.mark.parametrize(
    ("template", "ask", "reply", "thinking", "message"),
    [
        ("smollm2", {}, {"reasoning_content": "Hm."}, None, "reasoning.*no place"),
        ("qwen3", {}, {"reasoning_content": "Hm."}, False, "`enable_thinking` is false"),
        ("smollm2", {"name": "Ada"}, {}, None, "leaves out the `name` of message 1"),
        ("llama3_1", {}, CALLS, None, "leaves out the text of message 2"),
    ],
)
def test_what_the_template_has_no_place_for_is_refused(template, ask, reply, thinking, message):
    with pytest.raises(Refused, match=message):
        written(chat_template(template), [ASK | ask], REPLY | reply, thinking=thinking)


def test_a_template_that_forgets_earlier_turns_is_refused():
    chat = copy.copy(chat_template("smollm2"))
    chat.tokenizer = copy.copy(chat.tokenizer)
    chat.source = chat.tokenizer.chat_template = "{{ messages[-1].content }}:"
    with pytest.raises(Refused, match=r"message 1\b"):
        written(chat, [ASK, REPLY, ASK], REPLY)
