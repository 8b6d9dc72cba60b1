"""The table of stages, against dvc.yaml, the scripts and a real run."""

import runpy
import sys

import pytest
import yaml

import etude.pipeline
from etude.pipeline.executors.dvc.regression import RegressionCheck
from etude.pipeline.executors.local import LocalExecutor
from etude.pipeline.graph import STAGES, in_order, stage_named
from etude.schema.errors import UnknownName
from tests.support.projects import REPOSITORY

# `plan` rewrites only what changed, and each clone has run ids of its own.
UNCACHED = {"runs/plan": {"cache": False, "persist": True}, "report/mlflow.json": {"cache": False}}


def as_dvc_has_it(stage, version="${key}"):
    def paths(templates):
        filled = [path.format(version=version, parent="${item.from}") for path in templates]
        return [{path: UNCACHED[path]} if path in UNCACHED else path for path in filled]

    script = f"stages/{stage.name}.py"
    entry = {
        "cmd": f"python {script}" + f" {version}" * stage.per_version,
        "deps": stage.deps and [script, *paths(stage.deps + stage.after)],
        "outs": paths(stage.outs),
        "metrics": paths(stage.metrics),
    }
    return {key: value for key, value in entry.items() if value}


def test_dvc_yaml_is_the_table():
    expected = {"evaluate_v0": as_dvc_has_it(stage_named("evaluate"), "v0")}
    for stage in STAGES:
        entry = as_dvc_has_it(stage)
        repeated = {"foreach": "${versions}", "do": entry}
        expected[stage.name] = repeated if stage.per_version else entry
    expected["plan"] |= {"always_changed": True, "params": [{"params.yaml": None}]}
    assert yaml.safe_load((REPOSITORY / "dvc.yaml").read_text())["stages"] == expected


def test_each_stage_has_a_script_that_runs_it(monkeypatch):
    called = []
    monkeypatch.setattr(etude.pipeline, "run_stage", lambda *words: called.append(words))
    monkeypatch.setattr(sys, "argv", ["script", "v1"])
    scripts = sorted((REPOSITORY / "stages").glob("*.py"))
    for script in scripts:
        runpy.run_path(str(script))
    assert called == sorted((stage.name, *["v1"] * stage.per_version) for stage in STAGES)
    assert [script.stem for script in scripts] == [words[0] for words in called]


def test_the_local_executor_makes_every_out_in_order_and_then_nothing(project):
    project.set(tracking={"monitors": []})
    made, results = set(), []

    def perform(name, step):
        kind, _, version = name.partition("@")
        stage, names = stage_named(kind), {"version": version, "parent": "v0"}
        for path in (project.root / dep.format(**names) for dep in stage.deps + stage.after):
            assert path.exists() and (made & {path, *path.parents} or path.name == "_scores")
        results.append((name, step()))
        made.update(project.root / out.format(**names) for out in stage.outs + stage.metrics)
        return results[-1][1]

    executor = LocalExecutor(project.files)
    executor.perform = perform
    executor.run()
    assert results == [(name, "done") for name in in_order(["v1"])]
    assert all(path.exists() for path in made)
    results.clear()
    executor.run()
    assert [name for name, result in results if result != "cached"] == ["plan", "track"]


@pytest.mark.parametrize(
    ("words", "named"),
    [(["trian", "v1"], "'train'"), (["train"], "v1"), (["tasks", "v1"], "tasks")],
)
def test_run_stage_refuses_what_the_table_lacks(project, words, named):
    script = "import sys, etude.pipeline; etude.pipeline.run_stage(*sys.argv[1:])"
    [line] = project.command(sys.executable, "-c", script, *words, status=2).splitlines()
    assert named in line
    assert not project.files.runs.exists()


def test_the_champions_check_fails_with_its_childs_own_kind_of_error(project):
    project.set(trian={})
    with pytest.raises(UnknownName, match="'trian'"):
        RegressionCheck(project.files, {}).run()
