"""The stages with `trainer: verl`."""

import subprocess
import sys

import psutil

from etude.schema.files import read_jsonl
from etude.schema.version import Version
from etude.utils import fingerprint
from tests.support.processes import is_gone, wait_until
from tests.support.projects import REPOSITORY


def test_every_file_of_the_trainer_is_part_of_the_train_stages_plan(
    project, verl_python, monkeypatch
):
    hashed = set()
    monkeypatch.setattr(fingerprint, "file_digest", lambda path: hashed.add(path) or "")
    project.set(trainer={"preset": "verl", "python": str(verl_python)})
    project.stage("plan")
    folder = REPOSITORY / "src/etude/engines/verl"
    # Only `plan` checks the keys.
    assert {*folder.glob("[a-z]*.py")} - hashed == {folder / "keys.py"}


def test_a_run_learns_across_trainers_and_outlasts_a_killed_stage(project, verl_python):
    verl = {"preset": "verl", "python": str(verl_python), "devices": 2, "save_seconds": 0}
    versions = {"v1": {"from": "v0", "trainer": verl}, "v2": {"from": "v1"}}
    project.set(versions=versions, collect={"group_size": 16}, train={"lr": 0.01, "epochs": 2})
    project.set(tracking={"monitors": []})
    project.commit()
    project.command("dvc", "repro", "adapt@v1")

    with subprocess.Popen([sys.executable, "stages/train.py", "v1"], cwd=project.root) as stage:
        try:
            wait_until(lambda: any(project.files.work.glob("train@v1/*/saves/0*")), seconds=300)
            family = psutil.Process(stage.pid).children(recursive=True)
        finally:
            stage.kill()
    assert len(family) >= 3
    assert wait_until(lambda: all(is_gone(process.pid) for process in family))

    project.command("dvc", "repro")
    steps = read_jsonl(project.files.rounds("v1") / "steps.jsonl")
    assert [step["step"] for step in steps] == list(range(1, 9))
    assert max(step["sampler_gap"] for step in steps) < 1e-5
    assert Version.read(project.files.checkpoint("v2")).step > 8
    assert (
        project.json("runs/v1/eval/metrics.json")["reward"]
        > (project.json("runs/v0/eval/metrics.json")["reward"])
    )
    assert project.json("report/metrics.json")["gain_low"] > 0
