"""The stages of a run share one process, under the real dvc."""

import os
import re
import signal
import subprocess

import psutil
import pytest
import yaml

from etude.schema.version import Version
from tests.support.processes import is_gone, residents, wait_until, words_in
from tests.support.projects import ProbeProject

# Its rewards would differ if a stage found the count that an earlier one has left.
COUNTING = """
import itertools, os
from probe_agent import solve as probe

calls = itertools.count()
with open("runs/imports", "a") as file:
    print(os.getpid(), file=file)

async def solve(task, llm):
    return await probe(task, llm) + next(calls) % 7 / 10
"""
# `plan` imports it, and so do the stages that run it. ORDERS says what it does then.
OBEDIENT = """
import os, pathlib, signal, sys, time
from probe_agent import solve

with open("runs/imports", "a") as file:
    print(os.getpid(), file=file)
is_second = len(pathlib.Path("runs/imports").read_text().split()) == 2
print("imported in", os.environ["DVC_STAGE"], sys.argv[0])
if is_second:
    exec(os.environ.get("ORDERS", ""))
"""
HANG = "pathlib.Path('runs/hanging').touch(); time.sleep(300)"


def importers(project):
    return words_in(project.files.runs / "imports")


def test_a_run_in_one_process_gives_the_weights_of_a_process_for_each_stage(tmp_path, tiny_model):
    made = {}
    for resident in ("1", "0"):
        project = ProbeProject(tmp_path / resident, tiny_model())
        (project.root / "counting.py").write_text(COUNTING)
        project.set(task={"agent": "counting.py:solve"}, runners={"concurrency": 1})
        project.set(collect={"tasks": 3}, evaluate={"val_tasks": 2}, tracking={"monitors": []})
        project.set(versions={"v2": {"from": "v1"}})
        project.commit()
        project.command("dvc", "repro", "train@v2", ETUDE_RESIDENT=resident)
        wait_until(lambda: all(map(is_gone, importers(project))))  # noqa: B023
        assert Version.read(project.files.checkpoint("v2")).step == 6
        weights = project.snapshot("runs/*/checkpoint/**/*")
        made[resident] = weights, len(set(importers(project))), len(importers(project))
    assert made["1"][0] == made["0"][0]
    assert (made["1"][1:], made["0"][1:]) == ((1, 5), (5, 5))


@pytest.fixture
def twice(project):
    """A pipeline of two stages that import the agent, and load no model."""
    (project.root / "obedient.py").write_text(OBEDIENT)
    project.set(task={"agent": "obedient.py:solve"})
    set_second(project, "python stages/plan.py")
    project.commit()
    return project


def set_second(project, command):
    stages = {"first": {"cmd": "python stages/plan.py"}, "second": {"cmd": command}}
    (project.root / "dvc.yaml").write_text(yaml.safe_dump({"stages": stages}))


def is_over(project):
    return wait_until(lambda: all(map(is_gone, importers(project))) and not residents(project.root))


def test_each_stage_has_its_own_name_and_output_and_nothing_outlasts_the_run(twice):
    set_second(twice, "python stages/plan.py > second.log")
    output = twice.command("dvc", "repro")
    assert re.findall("imported.*", output) == ["imported in first stages/plan.py"]
    assert (twice.root / "second.log").read_text() == "imported in second stages/plan.py\n"
    first, second = importers(twice)
    assert first == second
    assert is_over(twice)


@pytest.mark.parametrize(
    "command",
    ["SOME=thing python stages/plan.py", "python -X utf8 stages/plan.py", "python stages/own.py"],
)
def test_a_stage_that_is_set_up_in_another_way_has_its_own_process(twice, command):
    script = (twice.root / "stages/plan.py").read_text()
    (twice.root / "stages/own.py").write_text(f"import warnings\n{script}")
    set_second(twice, command)
    twice.command("dvc", "repro")
    assert len(set(importers(twice))) == 2


def test_a_stage_after_one_that_spoiled_the_process_gets_a_new_one(twice):
    agent = twice.root / "obedient.py"
    agent.write_text(f"{OBEDIENT}os.environ['CUDA_VISIBLE_DEVICES'] = '3'")
    assert "starts anew, since the project sets CUDA" in twice.command("dvc", "repro")
    assert len(set(importers(twice))) == 2
    assert is_over(twice)


def test_code_that_cannot_be_imported_twice_gets_a_new_process(twice):
    output = twice.command("dvc", "repro", ORDERS="raise ValueError('registered already')")
    first, second, third = importers(twice)
    assert first == second != third
    assert "registered already" not in output


@pytest.mark.parametrize(
    ("orders", "status"),
    [("os._exit(7)", "7"), ("os.kill(os.getpid(), signal.SIGSEGV)", "-11|139")],
)
def test_dvc_learns_how_the_stage_ended(twice, orders, status):
    assert re.search(
        f"exited with ({status})", twice.command("dvc", "repro", status=255, ORDERS=orders)
    )
    assert is_over(twice)


@pytest.mark.parametrize("victim", ["the terminal's group", "script", "supervisor", "dvc"])
def test_ctrl_c_or_any_kill_ends_it(twice, victim):
    options = {"cwd": twice.root, "env": twice.environment(ORDERS=HANG), "start_new_session": True}
    with subprocess.Popen(["dvc", "repro"], stderr=subprocess.PIPE, text=True, **options) as dvc:
        wait_until((twice.files.runs / "hanging").exists)
        if victim == "script":
            psutil.Process(dvc.pid).children(recursive=True)[-1].kill()
        elif victim == "supervisor":
            residents(twice.root)[0].kill()
        elif victim == "dvc":
            dvc.kill()
        else:
            os.killpg(dvc.pid, signal.SIGINT)
        said = dvc.communicate(timeout=120)[1]
    assert dvc.returncode != 0
    assert "Traceback" not in said
    assert said.count("etude: interrupted") == (victim != "supervisor")
    assert is_over(twice)
