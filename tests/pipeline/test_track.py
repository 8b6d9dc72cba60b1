import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import psutil
import pytest
from mlflow import MlflowClient

import etude
from etude.pipeline import mirror as track
from etude.schema.errors import EtudeError, InputError
from etude.schema.files import read_jsonl
from etude.tracking.location import home


def read_runs(uri):
    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("etude").experiment_id])
    named = {r.info.run_name if "mlflow.parentRunId" in r.data.tags else "parent": r for r in runs}
    assert len(named) == len(runs)
    return client, named


def history(client, run, metric):
    return [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, metric)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def etude_ui(project, port):
    server = subprocess.Popen(
        ["etude", "ui", "--port", str(port)], cwd=project.root, env=project.environment()
    )
    try:
        for _ in range(600):
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                break
            except OSError:
                assert server.poll() is None
                time.sleep(0.2)
        yield
    finally:
        for process in psutil.Process(server.pid).children(recursive=True):
            process.kill()
        server.kill()
        server.wait()


def test_versions_show_while_the_run_goes_and_a_rerun_adds_nothing(project, monkeypatch):
    uri = f"sqlite:///{project.root / 'mlflow.db'}"
    monkeypatch.setattr(track, "_LIVE_SECONDS", 0)
    project.prepare()
    project.stage("evaluate", "v0")
    project.make("v1")
    client, runs = read_runs(uri)
    statuses = {name: run.info.status for name, run in runs.items()}
    assert statuses == {"parent": "RUNNING", "v0": "FINISHED", "v1": "RUNNING"}
    steps = read_jsonl(project.files.rounds("v1") / "steps.jsonl")
    losses = [(step["step"], step["loss"]) for step in steps]
    assert history(client, runs["v1"], "train/loss") == losses != []

    project.stage("evaluate", "v1")
    project.stage("report")
    for _ in range(2):
        project.stage("track")
        client, runs = read_runs(uri)
        assert {run.info.status for run in runs.values()} == {"FINISHED"}
        assert runs.keys() == {"parent", "v0", "v1"}
        assert history(client, runs["v1"], "train/loss") == losses
        gain = project.json("report/metrics.json")["gain"]
        assert history(client, runs["parent"], "test/gain") == [(0, gain)]
    child = runs["v1"]
    assert child.data.tags["mlflow.parentRunId"] == runs["parent"].info.run_id
    assert (child.data.params["train.lr"], child.data.params["from"]) == ("0.005", "v0")
    assert child.data.metrics["val/reward"] == project.json("runs/v1/eval/metrics.json")["reward"]
    [logged] = project.root.glob(f"mlartifacts/{child.info.run_id}/**/*.safetensors")
    assert (
        logged.read_bytes()
        == (project.files.checkpoint("v1") / "adapter" / logged.name).read_bytes()
    )

    rollouts, calls, samples = etude.load("v0", split="test", project=project.root)
    assert (len(rollouts), len(calls), len(samples)) == (20, 20, 0)
    assert rollouts.reward.mean() == pytest.approx(
        project.json("report/metrics.json")["baseline_reward"]
    )
    with pytest.raises(InputError, match="trained on nothing"):
        etude.load("v0", project=project.root)


def test_training_goes_on_while_the_server_is_down_and_track_catches_up(
    project, monkeypatch, caplog
):
    port = free_port()
    uri = f"http://127.0.0.1:{port}"
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{port}")
        with pytest.raises(EtudeError, match="was not updated") as failure:
            project.run_all()
    assert "was not updated" in caplog.text
    assert "secret" not in caplog.text + str(failure.value)
    assert not any(b"secret" in content for content in project.snapshot().values())

    # The server's store is the default one, which `etude ui` serves.
    project.set(tracking={"experiment": "elsewhere"})
    project.stage("plan")
    project.stage("track")
    with etude_ui(project, port):
        project.set(tracking={"experiment": "etude", "uri": uri})
        project.stage("plan")
        project.stage("track")
        client, runs = read_runs(uri)
        assert runs.keys() == {"parent", "v0", "v1"}
        files = client.list_artifacts(runs["v1"].info.run_id, "checkpoint")
        assert {file.path for file in files} == {"checkpoint/adapter", "checkpoint/version.json"}


def test_editing_a_line_makes_another_run_and_leaves_the_first_alone(project):
    project.run_all()
    first = project.json("report/mlflow.json")
    project.set(versions={"v1": {"from": "v0", "train": {"lr": 0.001}}})
    project.run_all()
    second = project.json("report/mlflow.json")
    assert second["run_id"] != first["run_id"]
    assert not set(second["versions"].values()) & set(first["versions"].values())


def test_a_temporary_experiment_tracks_in_the_real_project(tmp_path, monkeypatch):
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    assert home(tmp_path / ".dvc/tmp/exps/standalone/copy") == tmp_path
    assert home(tmp_path / "subproject") == tmp_path / "subproject"
