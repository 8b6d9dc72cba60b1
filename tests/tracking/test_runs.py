"""What a run looks like in MLflow."""

import math
import shutil
from statistics import fmean

import pytest

import etude
from etude.config.environment import home
from etude.evaluation.results import read_result
from etude.schema.errors import NotFound
from etude.schema.files import read_jsonl, write_json
from etude.tracking import mirror
from tests.tracking.nights import Store


def test_versions_show_while_the_run_goes_and_it_grows_in_place(project, empty_store, monkeypatch):
    store = Store(f"sqlite:///{shutil.copy(empty_store, project.root)}")
    monkeypatch.setattr(mirror, "_LIVE_SECONDS", 0)
    project.prepare()
    project.stage("evaluate", "v0")
    project.make("v1")
    [parent] = store.runs()
    v0, v1 = store.runs(parent)
    assert [run.info.status for run in (parent, v0, v1)] == ["RUNNING", "FINISHED", "RUNNING"]
    steps = read_jsonl(project.files.rounds("v1") / "steps.jsonl")
    losses = [(step["step"], step["loss"]) for step in steps]
    assert store.curve(v1, "train/loss") == store.curve(parent, "train/loss") == losses != []

    project.stage("evaluate", "v1")
    project.stage("report")
    project.stage("track")
    written = store.everything()
    project.stage("track")
    assert store.everything() == written
    assert len(list((project.root / "history/records").iterdir())) == 1
    versions = {"v0": v0.info.run_id, "v1": v1.info.run_id}
    ids = project.json("report/mlflow.json")
    assert (ids["run_id"], ids["versions"]) == (parent.info.run_id, versions)
    assert (v1.data.params["train.lr"], v1.data.params["from"]) == ("0.005", "v0")
    [logged] = project.root.glob(f"mlartifacts/{v1.info.run_id}/**/*.safetensors")
    adapter = project.files.checkpoint("v1") / "adapter" / logged.name
    assert logged.read_bytes() == adapter.read_bytes()

    rollouts, calls, samples = etude.load("v0", split="test", project=project.root)
    assert (len(rollouts), len(calls), len(samples)) == (20, 20, 0)
    baseline = project.json("report/metrics.json")["baseline_reward"]
    assert rollouts.reward.mean() == pytest.approx(baseline)
    with pytest.raises(NotFound, match=r'v0 .*split="val"'):
        etude.load("v0", project=project.root)

    def add_side_branch(lr):
        project.set(versions={"side": {"from": "v0", "train": {"lr": lr}}})
        project.stage("plan")
        project.make("side")
        for stage in (("evaluate", "side"), ("report",), ("track",)):
            project.stage(*stage)

    add_side_branch(0.001)
    [parent] = store.runs()
    assert {run.info.status for run in (parent, *store.runs(parent))} == {"FINISHED"}
    assert [step for step, _ in store.curve(parent, "val/reward")] == [0, 1, 2]
    assert store.curve(parent, "train/loss") == losses
    add_side_branch(0.002)
    first, second = store.runs()
    assert first.data.params["versions.2"] == "side from v0, train.lr=0.001"
    assert second.info.run_name == f"{first.info.run_name} versions.2=side from v0, train.lr=0.002"


def test_a_run_and_its_versions_have_the_same_metrics_which_are_the_files(nights, store):
    first, parent = store.runs()
    assert (first.data.params["start_id"], parent.data.params["start"]) == ("base", "champion")
    assert parent.data.params["start_id"] == nights.promoted[0]
    assert parent.info.run_name.startswith(f"grpo-from-{nights.promoted[0][:6]}-")
    _, child = store.runs(parent)
    assert child.data.metrics.items() <= parent.data.metrics.items()

    rollouts, calls, _ = etude.load("v1", project=nights.root)
    groups = rollouts.groupby("group_id").reward
    spent = int(calls.prompt_tokens.sum() + calls.completion_tokens.sum())
    validation = nights.json("runs/v1/eval/metrics.json")
    steps = read_jsonl(nights.files.rounds("v1") / "steps.jsonl")
    expected = {
        "train/reward": rollouts.reward.mean(),
        "train/pass_at_16": groups.max().mean(),
        "train/tied_groups": (groups.nunique() == 1).mean(),
        "tokens/completion": len(rollouts),
        "tokens/spent": spent,
        "tokens/trained": 2 * child.data.metrics["rollouts/trained"],
        "seconds/train": sum(step["seconds"] for step in steps),
        **{f"val/{name}": validation[name] for name in ("reward_low", "reward_high", "pass_at_1")},
        **{f"train/{name}": steps[-1][name] for name in ("entropy", "approx_kl", "clip_fraction")},
    }
    assert {name: child.data.metrics[name] for name in expected} == pytest.approx(expected)
    span = rollouts.ended_at.max() - rollouts.started_at.min()
    assert fmean(rollouts.ended_at - rollouts.started_at) < child.data.metrics["seconds/collect"]
    assert child.data.metrics["seconds/collect"] <= span + 1e-3
    assert steps[0]["approx_kl"] < 1e-8 < steps[1]["approx_kl"]
    before = read_result(nights.files, "v0").validation["reward"]
    assert store.curve(parent, "by_tokens/reward") == [(0, before), (spent, validation["reward"])]
    assert parent.data.metrics["test/gain"] == nights.json("report/metrics.json")["gain"]

    # A later verdict on the same run, which has no gain to report.
    verdict = nights.json("report/metrics.json") | {"gain": None}
    write_json(nights.files.report / "metrics.json", verdict)
    mirror.save_record(nights.files)
    mirror.sync(nights.files)
    assert math.isnan(store.runs()[1].data.metrics["test/gain"])
    assert len(store.registered()) == 2


def test_a_temporary_experiment_tracks_in_the_real_project(tmp_path, monkeypatch):
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    assert home(tmp_path / ".dvc/tmp/exps/standalone/copy") == tmp_path
    assert home(tmp_path / "subproject") == tmp_path / "subproject"
