"""A held-out question is found in a file's examples, however short it is or is written."""

import pytest

from etude.data.examples.leaks import LeakDetector
from etude.data.examples.reading import to_example
from etude.data.rows import Row
from etude.schema.records import Task

QUESTIONS = ["What is 2 + 2?", "法国的首都是哪里\uff1f", "cat", "What is the value of 17 + 2?"]
HELD_OUT = LeakDetector(
    [Task(q, {"question": q, "answer": "4", "check": "yes"}) for q in QUESTIONS],
    [Task("other", {"question": "What is 3 + 3?", "answer": "6", "check": "Yes"})],
)


def is_held_out(*said):
    turns = [(role, text) for q in said for role, text in (("user", q), ("assistant", "a"))]
    messages = [{"role": role, "content": text} for role, text in turns]
    return to_example(Row("a row", {"messages": messages})) in HELD_OUT


@pytest.mark.parametrize(
    "said",
    [
        "What is 2 + 2?",
        "what is 2+2",
        "Question: WHAT IS 2 + 2?\nAnswer:",
        "Be brief. What is 2 + 2? Think first.",
        "<q>What is 2 + 2?</q>",
        "请回答\uff1a法国的首都是哪里?",
        "Cat.",
        "tell me what is the value of 17+2 please",
    ],
)
def test_a_held_out_question_is_found(said):
    assert is_held_out(said) and is_held_out("Hello", said)


@pytest.mark.parametrize(
    "said",
    [
        "What is 3 + 3?",
        "What is 2 + 22?",
        "What is 2 - 2?",
        "What is the value of 17 + 25?",
        "Name a category of cat food.",
        "Legs: 4",
        "yes",
    ],
)
def test_other_questions_and_shared_labels_are_kept(said):
    assert not is_held_out(said)
