import json
import re
import runpy
import sys
from fractions import Fraction
from pathlib import Path

import pytest

from etude.agents.client import final_answer
from etude.agents.maths import CALCULATOR, MAX_TURNS, expected_answer, read_number
from etude.agents.word_problems import wordings_of
from etude.schema.errors import InvalidValue
from etude.schema.records import Status

MATHS = "task: maths"
TASK = {"question": "Bo has 1000 pens and finds 234. How many now?", "answer": "So\n#### 1,234"}
SCRIPT = Path(__file__).parents[2] / "examples/tool_demonstrations.py"


def call(arguments, name="calculator"):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


GOOD = call({"expression": "1000+234"})


@pytest.mark.parametrize(
    ("replies", "reward", "well_formed", "called_tool"),
    [
        ([GOOD, "Answer: 1234"], 1, 1, 1),
        ([GOOD, "Answer: 1235"], 0, 1, 1),
        (["Answer: 1234"], 1, 1, 0),
        ([""], 0, 0, 0),
        ([TASK["question"]], 0, 0, 0),
        ([GOOD, "Answer: 1233, 1234 or 1235"], 0, 0, 1),
        ([GOOD[:30]], 0, 0, 0),
        ([call({"expression": "1"}, name="abacus")], 0, 0, 0),
        ([call({"expression": "1/0"}) + call({"sum": 1}), "Answer: 1234"], 1, 0, 0),
    ],
)
def test_replies_are_scored(play, replies, reward, well_formed, called_tool):
    rollout = play(MATHS, TASK, *replies).rollout
    assert (rollout.status, rollout.reward) == (Status.SUCCEEDED, reward)
    assert rollout.metrics == {"well_formed": well_formed, "called_tool": called_tool}


def test_a_model_that_never_answers_runs_out_of_turns(play):
    transcript = play(MATHS, TASK, f"Answer: 1234\n{GOOD}")
    assert (transcript.rollout.reward, len(transcript.calls)) == (0, MAX_TURNS)


@pytest.mark.parametrize("arguments", ["", "{", "[]", "7", "null", '{"expression": 7}', None])
def test_arguments_that_another_endpoint_lets_through_are_a_bad_call(arguments):
    with pytest.raises(ValueError, match="`expression`"):
        CALCULATOR.use("calculator", arguments)


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("3 and 4 make 7.\n**Answer:** $1,234.50.", "1234.5"),
        ("answer: -.5", "-0.5"),
        ("Answer: \N{MINUS SIGN}3", "-3"),
        ("12", None),
        ("Answer:", None),
        ("End with Answer: number.", None),
        ("Answer: 11,12", None),
        ("Answer: 11 12", None),
        ("Answer: 12\nor 13", None),
        ("Answer: 11\nAnswer: 12", None),
        ("Answer: " + "9" * 5000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_reply_must_end_with_its_one_answer(reply, number):
    assert read_number(final_answer(reply) or "") == (number and Fraction(number))


@pytest.mark.parametrize(
    ("answer", "number"),
    [("2 #### 3\n#### -1,000.25\n", "-1000.25"), (" 007", "7"), (0, "0"), (1e-5, "0.00001")],
)
def test_a_tasks_answer_is_bare_or_follows_the_mark(answer, number):
    assert expected_answer(TASK | {"answer": answer}) == Fraction(number)


@pytest.mark.parametrize("answer", ["It is 12", "####", "#### 1,5", "0,125", True, [12]])
def test_any_other_answer_is_refused(answer):
    with pytest.raises(InvalidValue, match=r"'Bo has .*`#### `"):
        expected_answer(TASK | {"answer": answer})


def test_a_task_that_cannot_be_scored_has_no_reward(play):
    transcript = play(MATHS, TASK | {"answer": "many"}, "Answer: 1")
    assert (transcript.rollout.status, transcript.rollout.reward) == (Status.ERRORED, None)
    assert "'many'" in transcript.rollout.error
    assert not transcript.calls


def test_every_answer_of_gsm8k_is_read(test_data):
    for line in (test_data / "gsm8k/train.jsonl").read_text().splitlines():
        task = json.loads(line)
        assert expected_answer(task) == int(task["answer"].split()[-1].replace(",", ""))


@pytest.fixture
def demonstrations(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, *map(str, arguments)])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def assert_the_agent_holds(play, demonstration, task):
    def without_ids(messages):
        return json.loads(re.sub(r'"call_\w+"', '"call"', json.dumps(messages)))

    replies = [
        message["content"] or call(json.loads(message["tool_calls"][0]["function"]["arguments"]))
        for message in demonstration["messages"]
        if message["role"] == "assistant"
    ]
    transcript = play(MATHS, task, *replies)
    last = transcript.calls[-1]
    assert without_ids(last.messages) == without_ids(demonstration["messages"][:-1])
    assert last.tools == demonstration["tools"]
    assert {transcript.rollout.reward, *transcript.rollout.metrics.values()} == {1}


def test_demonstrations_are_the_agents_conversations_on_training_wordings(play, demonstrations):
    made = demonstrations(100)
    wordings = [wording for operation in "+-*/" for wording in wordings_of("train", operation)]
    patterns = [re.sub(r"\\\{\w+\\\}", r"\\w+", re.escape(wording)) for wording in wordings]
    questions = [demonstration["messages"][1]["content"] for demonstration in made]
    assert len(set(questions)) == 100
    assert all(map(re.compile("|".join(patterns)).fullmatch, questions))
    total = sum(map(int, re.findall(r"\d+", questions[0])))
    assert_the_agent_holds(play, made[0], {"question": questions[0], "answer": total})


def test_demonstrations_follow_gsm8ks_steps(play, demonstrations, test_data, capsys):
    path = test_data / "gsm8k/train.jsonl"
    tasks = {task["question"]: task for task in map(json.loads, path.read_text().splitlines())}
    longest = max(demonstrations(100, "--gsm8k", path), key=lambda made: len(made["messages"]))
    assert_the_agent_holds(play, longest, tasks[longest["messages"][1]["content"]])
    with pytest.raises(SystemExit):
        demonstrations(len(tasks), "--gsm8k", path)
    assert re.search(r"has only \d+ tasks", capsys.readouterr().err)
