import json
import re
from fractions import Fraction
from itertools import combinations, islice

import pytest

from etude.agents.arithmetic import calculate, format_number
from etude.agents.calculator import is_correct, read_answer, use_calculator
from etude.agents.word_problems import WORDINGS, generate


@pytest.mark.parametrize(
    ("expression", "shown"),
    [
        ("2+3*4", "14"),
        (" ( 76.0 - 25.0 ) * 2", "102"),
        ("0.1+.2", "0.3"),
        ("100/8/5", "2.5"),
        ("2/3", "0.6667"),
        ("3--007", "10"),
        ("1-1.5", "-0.5"),
        ("5-5", "0"),
        ("99999999999999999999+1", "100000000000000000000"),
    ],
)
def test_arithmetic_is_exact(expression, shown):
    assert format_number(calculate(expression)) == shown


@pytest.mark.parametrize(
    "expression",
    [
        "",
        "()",
        "1/0",
        "9**9**9",
        "7//2",
        "1 2",
        "1.2.3",
        "2(3)",
        "...",
        "1,2",
        "abs(1)",
        "1+" * 200,
    ],
)
def test_anything_else_is_refused(expression):
    with pytest.raises(ValueError, match=r"not arithmetic|no value"):
        calculate(expression)


def test_svamps_equations_give_its_answers(test_data):
    records = json.loads((test_data / "svamp/SVAMP.json").read_text())
    wrong = [r["ID"] for r in records if calculate(r["Equation"]) != Fraction(str(r["Answer"]))]
    # That one record's equation and answer disagree in the source.
    assert wrong == ["chal-680"]


@pytest.mark.parametrize(
    "reply", ["", "1+2", "calc(1+2) calc(1-2)", "calc(1+2)\nAnswer: 3", "calc(x)"]
)
def test_only_one_whole_call_reaches_the_calculator(reply):
    assert use_calculator(reply) is None
    assert use_calculator(" calc((1+2)*3)\n") == 9


@pytest.mark.parametrize(
    ("reply", "correct"),
    [
        ("Answer: 12", True),
        ("Answer:12.0.", True),
        ("Answer: 12.01", False),
        ("Answer: -12", False),
        ("", False),
        ("Result: 12", False),
        ("Answer: 11 or 12 or 13", False),
        ("Answer: 12\nAnswer: 13", False),
        ("Bo has 12 lemons. How many lemons?", False),
    ],
)
def test_empty_echoed_and_many_answer_replies_earn_nothing(reply, correct):
    assert is_correct(read_answer(reply), {"answer": 12}) is correct


def wording_of(question):
    [wording] = [
        wording
        for wordings in WORDINGS.values()
        for wording in wordings
        if re.fullmatch(re.sub(r"\\\{\w+\\\}", r"\\w+", re.escape(wording)), question)
    ]
    return wording


def test_no_wording_is_in_two_splits():
    used = [
        {wording_of(task["question"]) for task in islice(generate(split, 0), 100)}
        for split in ("train", "val", "test")
    ]
    assert [len(wordings) for wordings in used] == [80, 20, 20]
    assert not any(left & right for left, right in combinations(used, 2))


def test_generated_answers_follow_from_the_questions_numbers():
    tasks = list(islice(generate("train", 3), 400))
    assert (
        tasks == list(islice(generate("train", 3), 400)) != list(islice(generate("train", 4), 400))
    )
    for task in tasks:
        small, large = sorted(map(int, re.findall(r"\d+", task["question"])))
        assert calculate(f"{large}{task['operation']}{small}") == task["answer"] > 0
