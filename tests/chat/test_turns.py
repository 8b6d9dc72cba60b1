"""Written replies become ids that the gateway would read back as the same replies."""

import pytest

from etude.chat.parser import ReplyReader
from etude.chat.renderer import Renderer
from etude.chat.turns import TurnWriter
from etude.data.examples.reading import to_example
from etude.data.rows import Row
from etude.schema.queries import Query, tool_call
from tests.support.chat_templates import chat_template, stock_ids

TOOL = {
    "type": "function",
    "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}},
}
MESSAGES = [
    {"role": "system", "content": "Be exact."},
    {"role": "user", "content": "Add 2 and 3, café."},
    {"role": "assistant", "tool_calls": [tool_call("abcdefghi", "add", '{"a": 2, "b": 3}')]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "five from the tool"},
    {"role": "assistant", "content": "It is 5."},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Yes."},
]
TEMPLATES = [
    "smollm2",
    "smollm3",
    "granite",
    "sentencepiece",
    "hermes",
    "always_thinks",
    "llama",
    "in_turns",
]
TEMPLATES += ["qwen2_5", "qwen3", "qwen3_thinking_2507", "llama3_1", "phi4", "olmo3_instruct"]


def writer_for(name):
    chat = chat_template(name)
    end, renderer = chat.tokenizer.eos_token_id, Renderer(chat)
    return chat, renderer, TurnWriter(chat, renderer, None, end, {end})


@pytest.mark.parametrize("template", TEMPLATES)
def test_loss_is_on_what_the_assistant_says_and_on_its_end_token(template):
    chat, renderer, writer = writer_for(template)
    example = to_example(Row("here", {"messages": MESSAGES, "tools": [TOOL]}))
    assert len(example.chosen) == 3
    for turn in example.chosen:
        query = Query(turn.messages, tools=[TOOL])
        prompt, (prompt_ids, reply_ids) = (
            renderer.prompt(query),
            writer.ids(turn.messages, [TOOL], turn.reply),
        )
        assert prompt_ids == chat.encode(prompt.text)
        assert reply_ids.index(chat.tokenizer.eos_token_id) == len(reply_ids) - 1
        reader = ReplyReader(query, renderer.tool_format, renderer.reasons, prompt.opening)
        heard = reader.finished(chat.decode(reply_ids[:-1]), seed=0)
        assert heard.content.strip() == (turn.reply["content"] or "")
        functions = [call["function"] for call in turn.reply.get("tool_calls", [])]
        assert [call["function"] for call in heard.tool_calls] == functions


def test_a_conversations_turns_join_into_the_templates_own_ids():
    chat, _, writer = writer_for("smollm2")
    messages = [MESSAGES[1], *MESSAGES[4:]]
    first, last = (writer.ids(messages[:at], [], messages[at]) for at in (1, 3))
    whole = stock_ids(chat, messages)
    assert all(whole[: len(ids)] == ids for ids in (first[0] + first[1], last[0] + last[1]))


@pytest.mark.parametrize("template", ["qwen3", "hermes", "always_thinks"])
def test_reasoning_is_learned_although_templates_drop_it_from_past_turns(template):
    chat, _, writer = writer_for(template)
    reply = {"role": "assistant", "content": "5", "reasoning_content": "Two and three."}
    prompt_ids, reply_ids = writer.ids([MESSAGES[1]], [], reply)
    assert chat.decode(prompt_ids + reply_ids).endswith("<think>\nTwo and three.\n</think>\n\n5")


def test_a_reply_that_was_cut_off_does_not_teach_stopping_there():
    chat, _, writer = writer_for("smollm2")
    assert writer.ids([MESSAGES[1]], [], MESSAGES[4], is_whole=False)[1] == chat.encode("It is 5.")
