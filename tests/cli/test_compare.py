"""`etude compare`, into a pipe and on a real terminal."""

import os
import pty
import re
import select
import shutil
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from wcwidth import wcswidth

import etude
from etude.cli.compare import TaskTranscripts, sheets
from etude.cli.main import main
from etude.config.plans import EvaluatePlan
from etude.schema.records import Status, Task
from etude.schema.tables import CALLS
from etude.schema.transcripts import Transcript
from etude.utils.columns import wrap
from tests.support.calls import HELLO, TOOLS, used
from tests.support.processes import words_in
from tests.support.projects import ProbeProject
from tests.support.records import make_call, make_rollout

PROMPT = "Enter: next, q: quit"
COMMAND = [sys.executable, "-c", "from etude.cli.main import main; main()", "compare", "v0", "v1"]
AWKWARD = (
    "日本語のテキスト🙂" * 9 + " cafe\u0301 ❤\ufe0f\tthen\x1b[2J\r\u202e\ud800 " + "word " * 30
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    """v1 has become the champion."""
    with ProbeProject(tmp_path_factory.mktemp("compare") / "project", tiny_model()) as project:
        project.set(collect={"group_size": 16}, train={"lr": 0.01, "epochs": 2})
        project.set(evaluate={"test_tasks": 30}, tracking={"monitors": []})
        project.run_all()
        yield project


@pytest.fixture
def copied(trained, tmp_path):
    return Path(shutil.copytree(trained.root, tmp_path / "copy"))


@pytest.fixture
def compare(trained, capsys):
    def run(*arguments, project=trained.root):
        main(["compare", *arguments, "--project", str(project)])
        return capsys.readouterr().out

    return run


def questions(text):
    return re.findall(r"^  ((?:train|val|test) \d+)$", text, re.MULTILINE)


def sheet(fields, *sides, width=60):
    """Of one task, from each side's conversation."""
    transcripts = []
    for reward, messages in enumerate(sides):
        calls = [
            make_call("r", at, [], [], messages=messages[:at], response=message, tools=TOOLS)
            for at, message in enumerate(messages)
            if message["role"] == "assistant"
        ]
        rollout = make_rollout("r", float(reward))
        failed = replace(rollout, reward=None, status=Status.ERRORED, error="no judge")
        transcripts.append(Transcript(rollout if calls else failed, calls, []))
    [lines] = sheets([TaskTranscripts(Task("t", fields), transcripts)], ["v0", "v1"], width)
    return lines


def reply(content):
    return {"role": "assistant", "content": content}


def test_it_shows_the_recorded_validation_rollouts(trained, compare, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBE_JOURNAL", str(tmp_path / "journal"))
    text = compare("v0", "champion", "--tasks", "99")
    assert not (tmp_path / "journal").exists()
    before, after = (
        etude.load(v, split="val", project=trained.root).rollouts for v in ("v0", "v1")
    )
    assert sorted(questions(text)) == sorted(task.split('"')[3] for task in before.task)
    assert text.endswith(f"v0 {before.reward.mean():.3f}, champion {after.reward.mean():.3f}.\n")
    assert re.search(r"^v0: reward \S+ +\| champion: reward \S+$", text, re.MULTILINE)
    assert not re.search(f"[\x1b\r]|{PROMPT}", text)
    assert questions(compare("v0", "v1")) == questions(text)[:5]
    assert questions(compare("v0", "v1", "--seed", "1")) != questions(text)[:5]


def test_the_agent_runs_for_a_champion_of_an_earlier_run(copied, compare, tmp_path, monkeypatch):
    recorded = compare("v0", "champion", "--tasks", "3")
    shutil.rmtree(copied / "runs/v1")
    events = (copied / "history/events.json").read_bytes()
    monkeypatch.setenv("PROBE_JOURNAL", str(tmp_path / "journal"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert compare("v0", "champion", "--tasks", "3", project=copied) == recorded
    assert len(words_in(tmp_path / "journal")) == 6
    assert (copied / "history/events.json").read_bytes() == events


def test_an_unknown_version_or_an_agent_that_is_out_of_reach(copied, compare, capsys):
    with pytest.raises(SystemExit, match="2"):
        compare("v0", "v11")
    assert "'v1'" in capsys.readouterr().err
    plan = EvaluatePlan.read(path := copied / "runs/plan/evaluate.json")
    task = plan.task.model_copy(update={"agent": "<agent>"})
    plan.model_copy(update={"task": task}).write(path)
    with pytest.raises(SystemExit, match="2"):
        compare("v0", "v1", project=copied)
    assert "`tune`" in capsys.readouterr().err


def test_turns_tool_calls_and_references_are_side_by_side():
    pair = {"prompt": HELLO, "chosen": "It rains.", "rejected": "No idea.", "level": 2}
    lines = sheet(pair, [*HELLO, reply("Sun.")], [*HELLO, *used("Bern"), reply("Rain.\n  Wet.")])
    assert lines == [
        "Task 1 of 1",
        "=" * 60,
        "level: 2",
        "tools:",
        "  weather, clock",
        "user:",
        "  hello",
        "",
        "v0: reward 0                 | v1: reward 1",
        "---------------------------- | ----------------------------",
        "model:                       | tool call:",
        '  Sun.                       |   weather({"city": "Bern"})',
        "                             | tool:",
        "                             |   Rain in Bern",
        "                             | model:",
        "                             |   Rain.",
        "                             |     Wet.",
        "",
        "chosen                       | rejected",
        "---------------------------- | ----------------------------",
        "assistant:                   | assistant:",
        "  It rains.                  |   No idea.",
        "",
        "Mean reward on the tasks shown: v0 0.000, v1 1.000.",
    ]


def test_other_references_and_a_rollout_that_failed():
    text = "\n".join(sheet({"messages": [*HELLO, reply("Good day.")]}, [], [*HELLO, reply("Hi")]))
    assert re.search(r"reference\n-+\nassistant:\n  Good day\.", text)
    assert all(part in text for part in ("v0: no reward, errored", "no judge", "(1 unscored)"))
    own = {"question": "Why?", "chosen": "Because.", "rejected": 0}
    assert re.search(r"Because\. +\|   0", "\n".join(sheet(own, [], [])))


@pytest.mark.parametrize("width", [10, 50, 51, 80])
def test_wide_characters_fit_and_no_control_character_is_left(width):
    said = [{"role": "user", "content": AWKWARD}, reply(AWKWARD)]
    lines = sheet({AWKWARD: AWKWARD}, said, said, width=width)
    assert all(0 <= wcswidth(line) <= width for line in lines)
    assert len({wcswidth(line.split(" |")[0]) for line in lines if " |" in line}) == (width > 50)
    shown = AWKWARD.replace("\x1b[2J\r\u202e\ud800", r"\x1b[2J\r\u202e\ud800")
    assert "".join("".join(wrap(AWKWARD, width)).split()) == "".join(shown.split())


def test_a_closed_pipe_ends_it_quietly(trained):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        done = subprocess.run(COMMAND, cwd=trained.root, stdout=pipe, stderr=subprocess.PIPE)
    assert done.stderr == b""


@contextmanager
def on_a_terminal(root, *arguments, size):
    """Yields a function that types a key, and gives what is shown up to a prompt or the end."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, size)
    modes = termios.tcgetattr(ours)
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = subprocess.Popen([*COMMAND, *arguments], cwd=root, **streams)
    os.close(theirs)

    def press(key):
        os.write(ours, key)
        shown = b""
        with suppress(OSError):  # how Linux says that the other end is closed
            while not shown.endswith(PROMPT.encode()):
                assert select.select([ours], [], [], 60)[0], shown
                if not (more := os.read(ours, 4096)):
                    break
                shown += more
        return [line.rpartition("\r")[2] for line in shown.decode().split("\r\n")]

    try:
        yield press
        assert (process.wait(60), termios.tcgetattr(ours)) == (0, modes)
    finally:
        process.kill()
        os.close(ours)


def test_a_terminal_gets_a_task_for_each_enter_until_q(trained):
    with on_a_terminal(trained.root, size=(24, 60)) as press:
        for number, key in enumerate([b"", b"\n", b"x\r"], 1):
            page = press(key)
            assert (page[:2], page[-1]) == ([f"Task {number} of 5", "=" * 60], PROMPT)
            assert len(questions("\n".join(page))) == 1
        assert press(b"q") == [""]


def test_a_long_task_takes_several_screens_and_the_last_has_no_prompt(copied):
    calls = list(CALLS.read(path := copied / "runs/v1/eval/calls.parquet"))
    CALLS.write(path, [replace(call, response=reply(AWKWARD)) for call in calls])
    with on_a_terminal(copied, "--tasks", "1", size=(8, 55)) as press:
        pages = [press(b"")]
        while pages[-1][-1] == PROMPT:
            pages.append(press(b"\n"))
    assert (len(pages) > 2, max(map(len, pages))) == (True, 8)
    assert all(0 <= wcswidth(line) <= 55 for page in pages for line in page)
    assert pages[-1][-2].startswith("Mean reward")
