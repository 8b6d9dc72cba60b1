"""Invariant 4: after `kill -9`, the same command finishes the run."""

import shutil
import signal
import subprocess
import sys

import pytest

import etude
from etude.schema.errors import TooManyErrors
from etude.schema.files import read_jsonl
from etude.utils.work import exclusive, work_folder

# Runs the real train stage, and kills it in the call of the method that argv names.
DIE_IN_TRAIN = """
import itertools, os, signal, sys
from etude.engines.embedded.optimizer import Optimizer
from etude.pipeline import run_stage

method, calls = getattr(Optimizer, sys.argv[1]), itertools.count(1)

def fatal(*arguments):
    if next(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return method(*arguments)

setattr(Optimizer, sys.argv[1], fatal)
run_stage("train", "v1")
"""


def forget(project, *folders):
    for folder in folders:
        shutil.rmtree(project.files.runs / folder)


def test_a_kill_in_collect_loses_and_repeats_no_finished_rollout(project, monkeypatch):
    project.set(runners={"concurrency": 8, "max_attempts": 1})
    project.prepare()
    project.stage("collect", "v1")
    whole = etude.load("v1", project=project.root)
    forget(project, "_work", "v1")

    journal = project.root / "journal"
    monkeypatch.setenv("PROBE_JOURNAL", str(journal))
    command = (sys.executable, "stages/collect.py", "v1")
    project.command(*command, status=-signal.SIGKILL, PROBE_KILL_AT="25")
    assert len(journal.read_text().split()) == 25
    assert not project.files.rollouts("v1").exists()
    [store_file] = project.files.work.glob("collect@v1/*/round-0.db")
    with etude.open_store(store_file) as store:
        finished = [rollout.rollout_id for rollout in store.query(status="succeeded")]
    # Those in progress, at most eight, may have been about to report.
    assert len(finished) >= 25 - 8
    journal.unlink()
    project.stage("collect", "v1")

    resumed = etude.load("v1", project=project.root)
    assert sorted(finished + journal.read_text().split()) == sorted(whole.rollouts.rollout_id)
    assert resumed.rollouts.attempts.max() == 2
    columns = ["rollout_id", "task_id", "seed", "status", "reward"]
    assert resumed.rollouts[columns].equals(whole.rollouts[columns])
    assert resumed.calls.response.equals(whole.calls.response)


@pytest.mark.parametrize(
    ("method", "call", "steps_left"),
    [("save", 3, 6), ("step", 7, 2)],
    ids=["while saving", "in the second round"],
)
def test_a_kill_in_train_gives_the_same_weights(project, monkeypatch, method, call, steps_left):
    from etude.engines.embedded.trainer import EmbeddedTrainer

    project.set(trainer={"save_seconds": 0}, train={"online_steps": 2}, runners={"concurrency": 1})
    project.prepare()
    project.make("v1")
    whole = project.snapshot("runs/v1/checkpoint/**/*")
    forget(project, "_work", "v1/checkpoint", "v1/rounds")

    project.command(sys.executable, "-c", DIE_IN_TRAIN, method, str(call), status=-signal.SIGKILL)
    assert not project.files.checkpoint("v1").exists()
    taken, step = [], EmbeddedTrainer.step
    monkeypatch.setattr(EmbeddedTrainer, "step", lambda *a: taken.append(a[2]) or step(*a))
    project.stage("train", "v1")

    assert taken == list(range(9 - steps_left, 9))
    assert project.snapshot("runs/v1/checkpoint/**/*") == whole
    steps = read_jsonl(project.files.rounds("v1") / "steps.jsonl")
    assert [step["step"] for step in steps] == list(range(1, 9))


@pytest.mark.parametrize(
    "pattern",
    [
        "saves/*/checkpoint/optimizer.safetensors",
        "saves/*/position.json",
        "rounds/1/rollouts/calls.parquet",
    ],
)
def test_damaged_work_is_made_again_from_the_same_rollouts(project, pattern):
    project.set(train={"online_steps": 2})
    project.prepare()
    project.make("v1")
    whole = project.snapshot("runs/v1/checkpoint/**/*") | project.snapshot("runs/v1/**/*.parquet")
    forget(project, "v1/checkpoint", "v1/rounds")
    file = max(project.files.work.glob(f"train@v1/*/{pattern}"))
    file.write_bytes(file.read_bytes()[:-100])
    project.stage("train", "v1")
    assert project.snapshot("runs/v1/**/*").items() >= whole.items()


def test_a_stage_that_ended_unrecorded_by_dvc_is_not_computed_again(project):
    project.prepare()
    project.stage("collect", "v1")
    whole = project.snapshot("runs/v1/**/*")
    forget(project, "v1")
    project.stage("plan")
    project.stage("collect", "v1")
    assert project.snapshot("runs/v1/**/*") == whole


def test_progress_is_kept_only_for_the_same_inputs_and_until_the_next_stage(project):
    with pytest.raises(KeyboardInterrupt), work_folder(project.files, "a", 1) as interrupted:
        raise KeyboardInterrupt
    with work_folder(project.files, "a", 2) as finished:
        assert interrupted.exists()
        assert finished != interrupted
    assert finished.exists()
    with work_folder(project.files, "b"):
        assert not finished.exists()
        assert not interrupted.exists()


def test_a_stage_waits_for_one_that_outlived_its_dvc(project):
    with exclusive(project.files):
        second = subprocess.Popen(
            [sys.executable, "stages/plan.py"], cwd=project.root, stderr=subprocess.PIPE, text=True
        )
        assert "Waiting for another" in second.stderr.readline()
        assert not project.files.plans.exists()
    second.communicate(timeout=120)
    assert second.returncode == 0


def test_an_outage_stops_the_stage_with_its_cause_and_the_same_command_recovers(
    project, monkeypatch
):
    project.set(tracking={"monitors": []})
    project.prepare()
    monkeypatch.setenv("PROBE_OUTAGE", "1")
    with pytest.raises(
        TooManyErrors, match=r"(?s)max_error_rate.*ConnectionError: the judge is down"
    ):
        project.stage("evaluate", "v0")
    assert not project.files.evaluation("v0").exists()
    monkeypatch.delenv("PROBE_OUTAGE")
    project.stage("evaluate", "v0")
    assert project.json("runs/v0/eval/metrics.json")["statuses"] == {"succeeded": 10}


def test_errors_under_the_limit_are_in_the_ledger(project, monkeypatch):
    """Invariant 3, end to end."""
    project.set(task={"max_error_rate": 1.0}, collect={"tasks": 40, "group_size": 2})
    project.prepare()
    monkeypatch.setenv("PROBE_OUTAGE", "1")
    project.make("v1")
    rollouts, _, samples = etude.load("v1", project=project.root)
    errored = rollouts[rollouts.status == "errored"]
    assert errored.reward.isna().all()
    assert set(errored.attempts) == {3}
    ledger = project.json("runs/v1/samples/ledger.json")
    assert ledger["left_out"]["errored"] == len(errored) == 24
    assert ledger["trained"] == samples.rollout_id.nunique() > 0
    assert ledger["requested"] == ledger["trained"] + sum(ledger["left_out"].values()) == 80
