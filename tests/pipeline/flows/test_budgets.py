"""Budgets, under `etude run` and a plain `dvc repro`. Each test goes on from the one before."""

import os
import sys
import time
from pathlib import Path

import pytest

import etude
from etude.gateway.routes import add_serving_routes
from etude.utils.http import address_of, listening, new_app, serving
from tests.pipeline.flows.projects import OrderedProject, stages_run
from tests.support.stage import embedded

# Enough for v1's 8 rollouts, and for a small part of v2's 400.
TOKENS = 1000
SECOND = "versions.v2.collect={tasks: 40, group_size: 10}"


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, tiny_model, webhook):
    """A project whose `etude run` has used up its tokens, and that run's output."""
    project = OrderedProject(tmp_path_factory.mktemp("budgets") / "p", tiny_model(), webhook)
    with embedded(tiny_model()) as referee, listening() as listener:
        add_serving_routes(app := new_app(), referee, None)
        with serving(app, listener):
            endpoint = {"base_url": f"{address_of(listener)}/v1", "model": "tiny"}
            project.set(
                task={"agent": "obedient_agent.py:consult"},
                auxiliary_models={"referee": endpoint},
                collect={"tasks": 2, "group_size": 4},
                runners={"concurrency": 4},
                tracking={"monitors": []},
            )
            project.commit()
            command = [Path(sys.executable).with_name("etude"), "run", "--versions", "3"]
            overrides = [f"max_auxiliary_tokens={TOKENS}", "versions.v2.from=v1", SECOND]
            # No environment is activated.
            yield project, project.command(*command, *overrides, PATH=os.defpath)


def gated(project):
    lines = (project.root / "report/versions.csv").read_text().splitlines()[1:]
    return [line.partition(",")[0] for line in lines]


def test_a_driven_run_that_is_out_of_tokens_gates_what_it_has_and_succeeds(stopped):
    project, output = stopped
    assert stages_run(output)[-4:] == ["evaluate@v1", "collect@v2", "report", "track"]
    assert f"max_auxiliary_tokens ({TOKENS}) is used up" in output
    assert gated(project) == ["v0", "v1"]
    assert project.json("runs/plan/v3/train.json")["parent"] == "v2"
    assert "path: runs/_history" in (project.root / "dvc.lock").read_text()
    assert project.command("git", "status", "--short").split() == ["??", "dvc.lock"]
    assert project.take_failures() == []


def test_saved_limits_stop_a_plain_dvc_too_which_gates_and_still_fails(stopped):
    project, _ = stopped
    output = project.command(
        "etude", "run", "--save", "versions.v2.from=v1", SECOND, "max_hours=1e-6"
    )
    assert stages_run(output)[:2] == ["plan", "collect@v2"]
    assert "max_hours (1e-06) is used up" in output
    assert "max_hours" in (project.root / "params.yaml").read_text()

    (project.root / "report/versions.csv").unlink()
    output = project.command("dvc", "repro", status=255)
    assert stages_run(output) == ["plan", "collect@v2"]
    assert "max_hours (1e-06) is used up. What was finished is gated" in output
    assert gated(project) == ["v0", "v1"]
    assert project.take_failures() == []


def test_each_run_has_its_tokens_anew_and_goes_on_from_the_last(stopped):
    project, _ = stopped
    second = {"from": "v1", "collect": {"tasks": 40, "group_size": 10}}
    project.set(versions={"v2": second}, max_auxiliary_tokens=TOKENS)
    output = project.command("dvc", "repro", status=255)
    assert f"max_auxiliary_tokens ({TOKENS}) is used up" in output
    assert gated(project) == ["v0", "v1"]

    project.set(max_auxiliary_tokens=None)
    resumed_at = time.time()
    project.command("dvc", "repro", "collect@v2")
    rollouts = etude.load("v2", project=project.root).rollouts
    assert (len(rollouts), rollouts.reward.isna().sum()) == (400, 0)
    assert 0 < (rollouts.ended_at < resumed_at).sum() < 400
