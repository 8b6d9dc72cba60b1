"""The pipeline under the real dvc. The tests share one project, and each leaves it up to date."""

import json
import re
import subprocess
import time

import pytest
from mlflow import MlflowClient

import etude
from tests.support.processes import residents, wait_until, words_in
from tests.support.projects import ProbeProject


def stages_run(output):
    return re.findall(r"^Running stage '(.+)':", output, flags=re.MULTILINE)


def mlflow_runs(project):
    client = MlflowClient(f"sqlite:///{project.root / 'mlflow.db'}")
    return client.search_runs([client.get_experiment_by_name("etude").experiment_id])


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, tiny_model):
    project = ProbeProject(tmp_path_factory.mktemp("dvc") / "my project", tiny_model())
    project.set(collect={"group_size": 16}, train={"lr": 0.01, "epochs": 2})
    project.set(evaluate={"test_tasks": 60})
    project.commit()
    return project, project.command("dvc", "repro")


@pytest.fixture
def project(first_run):
    return first_run[0]


def test_the_first_run_proves_a_gain_and_says_so(first_run):
    project, output = first_run
    order = stages_run(output)
    assert set(order[:3]) == {"plan", "tasks", "setup"}
    per_version = ["collect@v1", "adapt@v1", "train@v1", "evaluate@v1"]
    assert order[3:] == ["evaluate_v0", *per_version, "report", "track"]
    report = project.json("report/metrics.json")
    assert (report["best"], report["test_tasks"]) == ("v1", 60)
    assert 0 < report["gain_low"] <= report["gain"] <= report["gain_high"]
    assert report["gain"] == pytest.approx(report["best_reward"] - report["baseline_reward"])
    assert "v1 is the champion." in output
    assert "etude ui" in output
    assert re.search(r"128/128 in [\d:]+\n", output)
    assert project.command("git", "status", "--short").split() == ["??", "dvc.lock"]


def test_a_second_run_computes_nothing(project):
    before = project.snapshot()
    assert stages_run(project.command("dvc", "repro")) == ["plan"]
    assert project.snapshot() == before


def test_metrics_and_plots_are_shown(project):
    shown = json.loads(project.command("dvc", "metrics", "show", "--json"))[""]["data"]
    assert shown["report/metrics.json"]["data"] == project.json("report/metrics.json")
    assert "reward" in shown["runs/v1/eval/metrics.json"]["data"]
    project.command("dvc", "plots", "show")
    page = (project.root / "dvc_plots/index.html").read_text()
    assert "val_reward" in page
    assert "grad_norm" in page


def test_a_bad_edit_stops_at_plan_and_touches_no_result(project):
    good, before = (project.root / "params.yaml").read_text(), project.snapshot()
    for old, new, message in [
        ("minibatches", "minibaches", "Did you mean 'minibatches'?"),
        ("from: v0", "from: v9", "'v9', which is not a version"),
    ]:
        (project.root / "params.yaml").write_text(good.replace(old, new))
        output = project.command("dvc", "repro", status=255)
        assert stages_run(output) == ["plan"]
        assert message in output
        assert "Traceback" not in output
        assert project.snapshot() == before
    project.set()


def test_a_new_line_runs_only_that_version_report_and_track(project):
    before = {run.info.run_id for run in mlflow_runs(project)}
    project.set(versions={"v2": {"from": "v1", "collect": {"tasks": 2}}})
    per_version = ["collect@v2", "adapt@v2", "train@v2", "evaluate@v2"]
    assert stages_run(project.command("dvc", "repro")) == ["plan", *per_version, "report", "track"]
    new = [run.info.run_name for run in mlflow_runs(project) if run.info.run_id not in before]
    assert new == ["v2"]


def test_killing_dvc_itself_ends_the_stage_and_repeats_no_finished_rollout(project):
    project.set(versions={"side": {"from": "v0"}})
    journal = project.root / "runs/journal"
    environment = project.environment(PROBE_JOURNAL=str(journal))
    command = ("dvc", "repro", "collect@side")
    with subprocess.Popen(command, cwd=project.root, env=environment) as dvc:
        while len(words_in(journal)) < 32:
            assert dvc.poll() is None
            time.sleep(0.01)
        assert residents(project.root)
        dvc.kill()
    wait_until(lambda: not residents(project.root))
    [store_file] = project.files.work.glob("collect@side/*/round-0.db")
    with etude.open_store(store_file) as store:
        finished = [rollout.rollout_id for rollout in store.query(status="succeeded")]
    journal.unlink()
    assert "collect@side" in stages_run(project.command(*command, PROBE_JOURNAL=str(journal)))
    rollouts = etude.load("side", project=project.root).rollouts
    assert sorted(finished + words_in(journal)) == sorted(rollouts.rollout_id)
    del project.params["versions"]["side"]
    project.set()


def test_an_experiment_with_another_lr_keeps_the_first_collect(project):
    project.params["versions"].pop("v2", None)
    project.set()
    output = project.command("dvc", "exp", "run", "-n", "slow", "-S", "train.lr=0.002")
    assert stages_run(output) == ["plan", "train@v1", "evaluate@v1", "report", "track"]
    table = project.command("dvc", "exp", "show", "--csv")
    assert "slow" in table
    # It loses to the champion on validation, so it has no gain on the test tasks to show.
    assert "baseline_reward" in table
    parents = [run for run in mlflow_runs(project) if "mlflow.parentRunId" not in run.data.tags]
    assert sorted(run.data.params["train.lr"] for run in parents) == ["0.002", "0.01"]
    project.set()
    assert stages_run(project.command("dvc", "repro"))[-1] == "track"


def test_a_key_from_the_env_file_reaches_its_endpoint_and_no_saved_file(
    tmp_path, tiny_model, served
):
    project = ProbeProject(tmp_path / "keyed", tiny_model())
    (project.root / ".env").write_text(f"SERVED={served.api_key}\n")
    sampler = {"preset": "openai", "base_url": served.base_url, "model": "tiny"}
    line = {"from": "v0", "sampler": sampler | {"api_key": "${oc.env:SERVED}"}}
    project.set(versions={"v1": line})
    project.commit()
    output = project.command("dvc", "repro", "collect@v1")
    assert len(etude.load("v1", project=project.root).calls) == 64
    holding = [p for p, data in project.snapshot("**/*").items() if served.api_key.encode() in data]
    assert (holding, served.api_key in output) == ([".env"], False)
