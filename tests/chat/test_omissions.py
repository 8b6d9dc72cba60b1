"""What a chat template would leave out of a file's turn is written another way, or refused."""

import copy

import pytest

from etude.chat.template import RenderError
from etude.schema.messages import Message
from etude.schema.queries import tool_call
from tests.support.chat_templates import chat_template
from tests.support.rendering import query_of, renderer_of

ASK, REPLY = {"role": "user", "content": "Add."}, {"role": "assistant", "content": "5"}
CALLS = {"tool_calls": [tool_call("abcdefghi", "add", '{"a": 2}')]}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
THOUGHT = "<think>\nTwo and three.\n</think>\n\n5"


def written(chat, messages, reply, tools=(), thinking=None):
    query = query_of(messages, tools=[*tools], enable_thinking=thinking)
    prompt, said = renderer_of(chat).encode_example(query, Message.from_json(reply))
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
    ("template", "ask", "reply", "thinking", "named"),
    [
        (
            "smollm2",
            {},
            {"reasoning_content": "Hm."},
            None,
            "^(?!.*enable_thinking).*`reasoning_content`",
        ),
        (
            "qwen3",
            {},
            {"reasoning_content": "Hm."},
            False,
            "`reasoning_content`.*`enable_thinking`",
        ),
        ("smollm2", {"name": "Ada"}, {}, None, r"`name`.*message 1\b"),
        ("llama3_1", {}, CALLS, None, r"text.*message 2\b"),
    ],
)
def test_what_the_template_has_no_place_for_is_refused(template, ask, reply, thinking, named):
    with pytest.raises(RenderError, match=named) as refused:
        written(chat_template(template), [ASK | ask], REPLY | reply, thinking=thinking)
    assert refused.value.param == "messages"


def test_a_template_that_forgets_earlier_turns_is_refused():
    chat = copy.copy(chat_template("smollm2"))
    chat.tokenizer = copy.copy(chat.tokenizer)
    chat.source = chat.tokenizer.chat_template = "{{ messages[-1].content }}:"
    with pytest.raises(RenderError, match=r"message 1\b"):
        written(chat, [ASK, REPLY, ASK], REPLY)
