"""`dvc repro` on the probe task, whose best answer is known, with a tiny model."""

import pytest

from etude.schema.files import read_jsonl
from tests.gpu.models import DEVICE


@pytest.mark.parametrize("trainer", ["embedded", "verl"])
def test_a_run_learns_and_passes_the_gate(project, request, note, trainer):
    section = {"preset": trainer}
    if trainer == "verl":
        section["python"] = str(request.getfixturevalue("verl_python"))
    project.set(model={"device": DEVICE}, trainer=section, versions={"v2": {"from": "v1"}})
    project.set(collect={"group_size": 16}, train={"lr": 0.01, "epochs": 2})
    project.set(tracking={"monitors": []})
    project.commit()
    project.command("dvc", "repro")
    first_step = read_jsonl(project.files.rounds("v1") / "steps.jsonl")[0]
    metrics = project.json("report/metrics.json")
    note(logprob_gap=first_step["logprob_gap"], gain_low=metrics["gain_low"])
    assert metrics["gain_low"] > 0
