"""Written replies become ids that the gateway would read back as the same replies."""

import pytest

from etude.data.examples.reading import to_example
from etude.data.rows import Row
from etude.schema.messages import Message
from etude.schema.queries import tool_call
from tests.support.chat_templates import chat_template, stock_ids
from tests.support.rendering import query_of, renderer_of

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


def encoded(chat, messages, reply, **options):
    return renderer_of(chat).encode_turn(query_of(messages), Message.from_json(reply), **options)


@pytest.mark.parametrize("template", TEMPLATES)
def test_loss_is_on_what_the_assistant_says_and_on_its_end_token(template):
    renderer = renderer_of(chat := chat_template(template))
    example = to_example(Row("here", {"messages": MESSAGES, "tools": [TOOL]}))
    assert len(example.chosen) == 3
    for turn in example.chosen:
        query = query_of(turn.messages, tools=[TOOL])
        prompt_ids, reply_ids = renderer.encode_turn(query, Message.from_json(turn.reply))
        asked_ids, parser = renderer.encode_prompt(query, 2048)
        assert prompt_ids == asked_ids == chat.encode(renderer.render(query).text)
        assert reply_ids.index(chat.tokenizer.eos_token_id) == len(reply_ids) - 1
        heard = parser.finished(chat.decode(reply_ids[:-1]), seed=0)
        assert heard.content.strip() == (turn.reply["content"] or "")
        functions = [call["function"] for call in turn.reply.get("tool_calls", [])]
        assert [call.to_json()["function"] for call in heard.tool_calls] == functions


def test_a_conversations_turns_join_into_the_templates_own_ids():
    chat = chat_template("smollm2")
    messages = [MESSAGES[1], *MESSAGES[4:]]
    first, last = (encoded(chat, messages[:at], messages[at]) for at in (1, 3))
    whole = stock_ids(chat, messages)
    assert all(whole[: len(ids)] == ids for ids in (first[0] + first[1], last[0] + last[1]))


@pytest.mark.parametrize("template", ["qwen3", "hermes", "always_thinks"])
def test_reasoning_is_learned_although_templates_drop_it_from_past_turns(template):
    chat = chat_template(template)
    reply = {"role": "assistant", "content": "5", "reasoning_content": "Two and three."}
    prompt_ids, reply_ids = encoded(chat, [MESSAGES[1]], reply)
    assert chat.decode(prompt_ids + reply_ids).endswith("<think>\nTwo and three.\n</think>\n\n5")


def test_a_reply_that_was_cut_off_does_not_teach_stopping_there():
    chat = chat_template("smollm2")
    assert encoded(chat, [MESSAGES[1]], MESSAGES[4], is_whole=False)[1] == chat.encode("It is 5.")
