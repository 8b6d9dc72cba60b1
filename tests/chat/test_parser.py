import random

import pytest

from etude.chat.parser import ReplyParser
from etude.schema.messages import AssistantMessage
from etude.schema.queries import Query
from etude.schema.tool_formats import TOOL_FORMATS
from tests.support.calls import TOOLS, hermes, llama

PIECES = ["<think>", "</think>", "<tool_call>", hermes(), llama(), "{", "<", "\n", " ", "a", "b"]


def reader(form="hermes", reasons=True, opening="", **fields):
    return ReplyParser(Query(**fields), TOOL_FORMATS[form], reasons, opening)


@pytest.mark.parametrize("form", TOOL_FORMATS)
@pytest.mark.parametrize("stop", [[], ["\n\n"], ["ab", "ba"], ["aab", "<t"]], ids=repr)
def test_what_is_streamed_is_never_taken_back(form, stop):
    draw = random.Random(0)
    for _ in range(400):
        text = "".join(draw.choices(PIECES, k=draw.randrange(7)))
        opening = draw.choice(["", "<think>"])
        reading = reader(form, opening=opening, stop=stop, tools=draw.choice([[], TOOLS]))
        final = reading.finished(text, 0)
        for size in range(len(text) + 1):
            so_far = reading.unfinished(text[:size])
            assert final.content.startswith(so_far.content), (text, size)
            assert final.reasoning.startswith(so_far.reasoning), (text, size)


def test_half_a_character_is_not_streamed():
    assert reader().unfinished("An owl \ufffd") == AssistantMessage("An owl ")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n<think>\nHm.\n</think>\n\nFour.", AssistantMessage("Four.", "Hm.")),
        ("<think>\nCut sho", AssistantMessage("", "Cut sho")),
        ("Write <think>so</think>.", AssistantMessage("Write <think>so</think>.")),
        (f"<think>{hermes()}</think>No.", AssistantMessage("No.", hermes())),
    ],
)
def test_only_a_leading_block_is_reasoning_and_it_calls_nothing(text, expected):
    assert reader(tools=TOOLS).finished(text, 0) == expected


def test_a_model_that_does_not_reason_keeps_the_tags_as_content():
    assert reader(reasons=False).finished("<think>a</think>b", 0) == AssistantMessage(
        "<think>a</think>b"
    )


def test_one_bad_call_leaves_the_whole_reply_as_content():
    text = f"{hermes()}\n<tool_call>oops</tool_call>"
    assert reader(tools=TOOLS).finished(text, 0) == AssistantMessage(text)
