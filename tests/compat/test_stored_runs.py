"""Promise 2: what a release stored opens whole, and can be gone on from."""

import json
import re
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

import etude
from etude.cli.main import main
from etude.config.plans import SetupPlan
from etude.history.folder import History
from etude.schema.errors import NewerFormat
from etude.schema.files import FORMAT_VERSION
from etude.schema.layout import Project
from etude.schema.version import Version, is_intact
from tests.compat.make_run import contents
from tests.support.projects import ProbeProject


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def old(request, tmp_path, monkeypatch):
    with ProbeProject(tmp_path / "old", "model") as project:
        with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.xz")) as packed:
            packed.extractall(project.root, filter="data")
        monkeypatch.chdir(project.root)
        yield project


def test_its_tables_hold_all_that_they_held(old):
    now = contents(old.root)
    for name, rows in old.json("expected.json")["v1"].items():
        assert len(rows) > 100
        assert [{key: row[key] for key in rows[0]} for row in now[name]] == rows


def test_its_plans_are_read_and_its_stages_run_from_them(old):
    first, trained = (Version.read(old.files.checkpoint(name)) for name in ("v0", "v1"))
    setup = SetupPlan.read(old.files.plan("setup"))
    assert [each.name for each in (*setup.samplers, *setup.trainers)] == ["embedded"] * 2
    for stage in [("setup",), ("adapt", "v1"), ("train", "v1")]:
        old.stage(*stage)
    assert Version.read(old.files.checkpoint("v0")).weights_id == first.weights_id
    assert Version.read(old.files.checkpoint("v1")).step == trained.step > 0


def test_its_validation_rollouts_are_compared_without_running_the_agent(old, capsys):
    (old.root / "probe_agent.py").unlink()
    main(["compare", "v0", "champion"])
    assert "val 0" in capsys.readouterr().out


def test_its_store_goes_on(old):
    ids = old.json("expected.json")["store"]

    def agent(task, prompt: etude.PromptTemplate):
        return len(prompt.format(**task))

    with etude.open_store("store.db") as store:
        list(etude.Runner(agent, store).iter(idle_seconds=0))
        rollouts = store.get(ids)
    assert [(r.task, r.reward, r.attempts, r.metrics) for r in rollouts] == [
        ({"a": "007"}, 0.5, 1, {"turns": 2}),
        ({"a": 2}, 14, 2, {}),
        ({"a": 3}, 14, 1, {}),
    ]


def test_its_champion_is_exported_and_trained_on_with_its_optimizer(old):
    champion = History.of(old.files).champion
    assert is_intact(champion.verified())
    main(["export", "adapter", "exported", "--version", "champion"])
    assert Path("exported/adapter_model.safetensors").exists()
    before, reward = Version.read(champion.checkpoint), old.json("runs/v1/eval/metrics.json")

    params = Path("params.yaml")
    # Hotter, or a policy that has learned its task would tie in every group.
    hotter = params.read_text().replace("collect:\n", "collect:\n  temperature: 5\n")
    params.write_text(hotter + "start: champion\n")
    old.run_all()

    after = Version.read(old.files.checkpoint("v1"))
    assert old.json("runs/v0/eval/metrics.json")["reward"] == reward["reward"]
    assert after.parent == before.id
    assert after.step > before.step > 0
    moments = load_file(old.files.checkpoint("v1") / "optimizer.safetensors")
    assert {int(v) for name, v in moments.items() if name.endswith("/step")} == {after.step}
    assert [e.kind for e in History.of(old.files).events()][:3] == ["tried", "passed", "promoted"]


def renumber(path, version):
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": version}))
    elif path.suffix == ".parquet":
        table = pq.read_table(path).replace_schema_metadata({"etude.format_version": str(version)})
        pq.write_table(table, path)
    else:
        with closing(sqlite3.connect(path)) as store:
            store.execute(f"PRAGMA user_version = {version}")


@pytest.mark.parametrize(
    ("file", "use"),
    [
        ("runs/v1/rollouts/calls.parquet", lambda: etude.load("v1")),
        ("runs/v1/samples/samples.parquet", lambda: etude.load("v1")),
        ("runs/v1/checkpoint/version.json", lambda: is_intact(Path("runs/v1/checkpoint"))),
        ("history/events.json", lambda: History.of(Project()).champion),
        ("store.db", lambda: etude.open_store("store.db")),
    ],
)
def test_a_newer_format_is_refused_by_name_and_left_as_it_is(old, file, use):
    renumber(Path(file), newer := FORMAT_VERSION + 1)
    content = Path(file).read_bytes()
    with pytest.raises(NewerFormat, match=f"{re.escape(file)}: .*format {newer}"):
        use()
    assert Path(file).read_bytes() == content
