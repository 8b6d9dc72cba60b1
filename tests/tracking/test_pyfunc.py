"""Registered versions as `mlflow.pyfunc.load_model` gives them, beside `etude serve`."""

import gc
import json
import shutil
import threading
from pathlib import Path

import httpx2
import mlflow
import pandas
import pytest
from mlflow.exceptions import MlflowException

from etude.schema.errors import Mismatch, NotFound
from etude.schema.files import write_jsonl
from etude.schema.version import Version, is_intact
from etude.tracking import mirror
from etude.tracking.record import RunRecord, record_files
from tests.support.calls import TOOLS, used
from tests.support.models import save_byte_model
from tests.support.projects import ProbeProject
from tests.tracking.nights import Store

ASKED = [{"role": "user", "content": "Rain?"}]
SCHEMA = {
    "type": "object",
    "properties": {"wet": {"type": "boolean"}, "at": {"properties": {"h": {"enum": [1, 2]}}}},
    "required": ["wet"],
}
REQUESTS = [
    {},
    {"max_tokens": 12},
    {"max_tokens": 12, "temperature": 1.0, "seed": 3, "n": 2},
    {"max_tokens": 12, "tools": TOOLS[:1], "messages": [*ASKED, *used("Bern")]},
    {
        "max_tokens": 100,
        "tools": [{"type": "function", "function": {"name": "stop", "strict": True}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    },
    {
        "max_tokens": 12,
        "response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": SCHEMA}},
    },
]


@pytest.fixture(scope="module")
def shipped(tmp_path_factory, empty_store):
    """A version that has learned to say 7, whose base model is a folder in the project."""
    with ProbeProject(tmp_path_factory.mktemp("pyfunc") / "project", "base") as project:
        save_byte_model("llama", project.root / "base", max_position_embeddings=2048)
        shutil.copy(empty_store, project.root)
        rows = [{"prompt": f"{'Rain?' * (n % 3)} {n}", "completion": "77"} for n in range(16)]
        write_jsonl(project.root / "rows.jsonl", rows)
        project.params.pop("data")
        project.set(task="chat", algorithm={"preset": "sft", "file": "rows.jsonl"})
        project.set(train={"lr": 0.02, "epochs": 4}, evaluate={"val_tasks": 2, "test_tasks": 2})
        project.run_all()
    return project


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Loads from a project's registry, in another folder."""
    monkeypatch.chdir(tmp_path)

    def from_registry(project, name="etude/1", **options):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project.root / 'mlflow.db'}")
        return mlflow.pyfunc.load_model(f"models:/{name}", **options)

    return from_registry


def gist(completion):
    for choice in completion["choices"]:
        for call in choice["message"].get("tool_calls", []):
            del call["id"]
    return {key: value for key, value in completion.items() if key not in ("id", "created")}


def test_it_answers_as_etude_serve_does(shipped, load):
    requests = [{"messages": ASKED, "return_token_ids": True} | request for request in REQUESTS]
    with shipped.serving("--version", "v1") as url:
        client = httpx2.Client(base_url=url, trust_env=False, timeout=60)
        served = [gist(client.post("/chat/completions", json=body).json()) for body in requests]
    model = load(shipped)
    assert [gist(model.predict(body)) for body in requests] == served
    default, _, _, _, called, structured = (each["choices"][0]["message"] for each in served)
    assert default["content"] == "7"
    assert called["tool_calls"][0]["function"]["name"] == "stop"
    assert structured["content"].startswith("{")
    assert served[0]["system_fingerprint"] == Version.read(shipped.files.checkpoint("v1")).id


def test_params_batches_and_streams_say_the_same(shipped, load):
    model, requests = load(shipped), [{"messages": ASKED} | request for request in REQUESTS]
    alone = [gist(model.predict(request)) for request in requests]
    for batch in (requests, pandas.DataFrame(requests)):
        assert list(map(gist, model.predict(batch))) == alone
    params = {"max_tokens": 12, "temperature": 1, "seed": 3}
    assert gist(model.predict({"messages": ASKED, "n": 2}, params)) == alone[2]
    deltas = [chunk["choices"][0]["delta"] for chunk in model.predict_stream(requests[1])]
    said = "".join(delta.get("content", "") for delta in deltas)
    assert said == alone[1]["choices"][0]["message"]["content"]


def test_bad_requests_are_refused_and_a_dropped_model_leaves_no_thread(shipped, load):
    gc.collect()
    before, model = set(threading.enumerate()), load(shipped)
    for request, fact in [
        ("Rain?", "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ASKED, "temperature": -1}, "temperature"),
        ({"messages": [{"role": "user", "content": "z" * 3000}]}, "tokens"),
    ]:
        with pytest.raises(MlflowException, match=fact) as refusal:
            model.predict(request)
        assert refusal.value.get_http_status_code() == 400
    assert model.predict({"messages": ASKED})["object"] == "chat.completion"
    del model, refusal
    gc.collect()
    ours = {t for t in threading.enumerate() if not t.name.startswith(("Mlflow", "tqdm"))} - before
    for thread in ours:
        thread.join(10)  # a closed loop's executor ends by itself
    assert not [thread for thread in ours if thread.is_alive()]


def test_its_base_model_may_move_but_not_change(shipped, load, tmp_path, tiny_model):
    elsewhere = {"project": str(tmp_path)}
    with pytest.raises(NotFound, match="base_model"):
        load(shipped, model_config=elsewhere)
    with pytest.raises(Mismatch, match="base_model"):
        load(shipped, model_config={"base_model": str(tiny_model())})
    shutil.copytree(shipped.root / "base", tmp_path / "moved")
    config = elsewhere | {"base_model": "moved", "sampler": {"name": "embedded", "cache_mb": 8}}
    reply = load(shipped, model_config=config).predict({"messages": ASKED})
    assert reply["choices"][0]["message"]["content"] == "7"


def test_the_artifacts_are_still_a_checkpoint_and_hold_no_code(shipped, load):
    load(shipped)
    folder = Path(mlflow.artifacts.download_artifacts("models:/etude/1"))
    assert is_intact(folder) and (folder / "adapter").is_dir()
    kinds = {file.suffix for file in folder.rglob("*") if file.is_file()}
    assert kinds <= {"", ".json", ".safetensors", ".md"}


def test_a_version_that_is_not_in_the_history_loads(nights, load):
    shutil.rmtree(nights.history.versions / nights.champion)
    mirror.sync(nights.files)
    reply = load(nights, "etude/2").predict({"messages": ASKED})
    assert (reply["system_fingerprint"], reply["usage"]["completion_tokens"]) == (
        nights.promoted[1],
        1,
    )


def test_a_champion_that_was_registered_as_a_bare_checkpoint_becomes_a_model(
    nights, load, monkeypatch
):
    for file in record_files(nights.history.records):
        record = json.loads(file.read_text())
        del record["candidate"]["inference"]
        RunRecord.model_validate(record).write(file)
    with monkeypatch.context() as patch:
        patch.setattr(mirror, "add_flavor", lambda *_: None)
        mirror.sync(nights.files)
    assert not list(nights.root.glob("mlartifacts/**/MLmodel"))
    mirror.sync(nights.files)
    reply = load(nights, "etude@champion").predict({"messages": ASKED})
    assert reply["system_fingerprint"] == nights.champion
    store = Store(nights.uri)
    assert len(store.registered()) == 2

    store.client.set_tag(run_id := store.registered()[1].run_id, "etude.inference", "")
    store.client.delete_run(run_id)
    assert mirror.sync(nights.files)
