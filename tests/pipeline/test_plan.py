import shutil
import sys

import pytest

from etude.schema.errors import (
    Insecure,
    InvalidCode,
    Malformed,
    Mismatch,
    MissingValue,
    NotEnoughData,
    NotEnoughHardware,
    NotFound,
    TooLarge,
    UnknownName,
    Unloadable,
)
from etude.schema.version import seal

ENDING = {"report", "track"}
AGENT_STAGES = {"evaluate", "report", "track", "v1/collect", "v2/collect"}


def plans_changed_by(project, edit):
    project.set(versions={"v2": {"from": "v1"}})
    project.stage("plan")
    before = project.snapshot()
    edit()
    project.stage("plan")
    changed = {name for name, content in project.snapshot().items() if before.get(name) != content}
    watched = {name for name in changed if not name.endswith(".full.json")}
    return {name.removeprefix("runs/plan/").removesuffix(".json") for name in watched}


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        ({}, set()),
        ({"runners": {"timeout_seconds": 9}, "trainer": {"batch_tokens": 9}}, set()),
        ({"task": {"max_error_rate": 0.5}, "sampler": {"cache_mb": 9}}, set()),
        ({"train": {"lr": 0.1}}, {"v1/train", "v2/train", *ENDING}),
        ({"algorithm": {"kl": 0.1}}, {"v1/train", "v2/train", *ENDING}),
        ({"collect": {"top_p": 0.5}}, {"v1/collect", "v2/collect", *ENDING}),
        ({"evaluate": {"samples": 2}}, {"evaluate", "report", "track"}),
        ({"tracking": {"experiment": "other"}}, {"track"}),
        ({"gate": {"margin": 0.1}}, ENDING),
        ({"gate": {"promote": "manual"}}, {"track"}),
        ({"gate": {"on_promote": "true"}, "max_hours": 1, "keep": 1}, set()),
        ({"versions": {"v2": {"from": "v1", "train": {"lr": 0.1}}}}, {"v2/train", *ENDING}),
    ],
)
def test_an_edit_changes_only_the_plans_that_it_affects(project, edit, changed):
    assert plans_changed_by(project, lambda: project.set(**edit)) == changed


@pytest.mark.parametrize("edited", ["mine.py", "helpers/judge.py", "prompt.txt"])
def test_editing_the_agent_or_what_it_uses_reruns_the_stages_that_run_it(project, edited):
    (project.root / "helpers").mkdir()
    (project.root / "helpers/judge.py").write_text("SCORE = 1\n")
    (project.root / "prompt.txt").write_text("Be brief.\n")
    (project.root / "mine.py").write_text(
        "def solve():\n    from helpers import judge\n    return judge.SCORE\n"
    )
    project.set(task={"agent": "mine.py:solve", "deps": ["prompt.txt"]})
    path = project.root / edited
    assert (
        plans_changed_by(project, lambda: path.write_text(path.read_text() + "\n")) == AGENT_STAGES
    )


def test_an_agent_in_a_package_outside_the_project_is_watched(project, monkeypatch, tmp_path):
    package = tmp_path / "src/elsewhere"
    package.mkdir(parents=True)
    (package / "judge.py").write_text("SCORE = 1\n")
    (package / "agent.py").write_text(
        "from .judge import SCORE\n\ndef solve():\n    return SCORE\n"
    )
    monkeypatch.syspath_prepend(package.parent)
    project.set(task={"agent": "elsewhere.agent:solve"})
    assert (
        plans_changed_by(project, lambda: (package / "judge.py").write_text("SCORE = 2"))
        == AGENT_STAGES
    )


def test_a_stage_script_hides_no_package_from_the_agent(project):
    (project.root / "packages").mkdir()
    (project.root / "packages/evaluate.py").write_text("def solve():\n    return 1\n")
    project.set(task={"agent": "evaluate:solve"})
    assert "Planned" in project.command(sys.executable, "stages/plan.py", PYTHONPATH="packages")


@pytest.mark.parametrize(
    ("file", "old", "changed"),
    [
        ("algorithms/policy_gradient.py", "log_ratio.abs()", {"v1/train", "v2/train", "report"}),
        (
            "engines/embedded/optimizer.py",
            "import torch",
            {"v1/train", "v2/train", "report"},
        ),
        ("report/templates/page.html", "<body", {"track"}),
        ("report/summary.py", "def write_summary", ENDING),
    ],
)
def test_editing_the_library_reruns_the_stages_that_use_that_code(
    project, monkeypatch, tmp_path, file, old, changed
):
    from etude.utils import fingerprint

    shutil.copytree(fingerprint._LIBRARY / "etude", tmp_path / "etude")
    monkeypatch.setattr(fingerprint, "_LIBRARY", tmp_path)
    path = tmp_path / "etude" / file
    edited = path.read_text().replace(old, f"{old} ")
    assert plans_changed_by(project, lambda: path.write_text(edited)) == changed


def test_editing_the_task_file_reruns_tasks(project):
    path = project.root / "tasks.csv"
    path.write_text("question\n" + "".join(f"q{number}\n" for number in range(40)))
    project.set(data={"path": "tasks.csv"})
    changed = plans_changed_by(project, lambda: path.write_text(path.read_text() + "more\n"))
    assert changed == {"tasks", *ENDING}


@pytest.mark.parametrize(
    ("edit", "kind", "message"),
    [
        ({"trian": {}}, UnknownName, r"params.yaml, line \d+: .*'trian'.*'train'"),
        ({"data": {"path": "taks.csv"}}, NotFound, "taks.csv .*'tasks.csv'"),
        ({"data": {"path": "tasks.csv"}}, NotEnoughData, "tasks.csv .* 1 "),
        (
            {"data": {"path": "tasks.csv", "fields": {"question": "{Bodi}"}}},
            UnknownName,
            "tasks.csv, line 2: .*'Bodi'.*'body'",
        ),
        ({"task": {"reads": {"answer": "number"}}}, MissingValue, "'answer'"),
        ({"task": {"agent": "probe_agent.py:sovle"}}, UnknownName, "'sovle'.*'solve'"),
        ({"task": {"agent": "probe_agent.py:generate"}}, UnknownName, "'split'"),
        ({"task": {"agent": "absent.py:solve"}}, NotFound, "absent.py"),
        (
            {"task": {"agent": "broken.py:solve"}},
            InvalidCode,
            r"ZeroDivisionError.*broken.py, line 1",
        ),
        ({"task": {"generator": "os:getcwd"}}, InvalidCode, r"\(split, seed\)"),
        ({"task": {"generator": None}}, MissingValue, "data.path.*task.generator"),
        ({"task": {"deps": ["absent"]}}, NotFound, "task.deps .*absent"),
        ({"model": "smollm2-153m"}, UnknownName, "'smollm2-153m'.*'smollm2-135m'"),
        ({"model": "./models/absent/"}, NotFound, "'./models/absent/'"),
        ({"model": "conf"}, Unloadable, "conf .*config.json"),
        ({"model": {"max_model_len": 513}}, TooLarge, "513.* 512 "),
        ({"start": "champion"}, NotFound, "champion"),
        ({"start": "conf"}, NotFound, "conf .*version.json"),
        ({"start": "other"}, Mismatch, "another/model"),
        ({"versions": {"v2": {"from": "v3"}}}, UnknownName, "v2 .*'v3'"),
        ({"tracking": {"uri": "http://[::1"}}, Malformed, "tracking.uri"),
        ({"tracking": {"uri": "http://me:secret@127.0.0.1"}}, Insecure, "tracking.uri"),
    ],
)
def test_bad_input_stops_the_plan_before_it_writes(project, edit, kind, message):
    (project.root / "tasks.csv").write_text("Body\nsome text\n")
    (project.root / "broken.py").write_text("1 / 0\n")
    other = project.root / "other"
    seal(other, base_model="another/model", base_revision="1", parent=None, step=0, cursor=0)
    project.stage("plan")
    before = project.snapshot()
    project.set(**edit)
    with pytest.raises(kind, match=message):
        project.stage("plan")
    assert project.snapshot() == before


def test_a_model_that_the_hub_does_not_give_is_one_message_and_status_2(project):
    project.set(model="nobody/no-such-model")
    output = project.command(sys.executable, "stages/plan.py", status=2, HF_HUB_OFFLINE="1")
    [message] = output.splitlines()
    assert "params.yaml, line " in message
    assert "'nobody/no-such-model'" in message and "Hub" in message


@pytest.mark.parametrize(
    ("edit", "kind", "message"),
    [
        ({"model": {"device": "cuda:99"}}, NotEnoughHardware, "model.device .*cuda:99"),
        ({"model": {"lora": {"targets": ["q_prj", "v_proj"]}}}, UnknownName, "'q_prj'.*'q_proj'"),
        (
            {"versions": {"v2": {"from": "v1", "sampler": {"cache_mb": 0.01}}}},
            TooLarge,
            "sampler.cache_mb",
        ),
    ],
)
def test_what_needs_the_model_is_checked_in_setup(project, edit, kind, message):
    project.set(**edit)
    with pytest.raises(kind, match=message):
        project.prepare()


def test_plan_adapt_and_the_command_load_neither_torch_nor_mlflow(project):
    project.prepare()
    project.stage("collect", "v1")
    program = (
        "import sys, etude, etude.cli.main, etude.cli.runner\n"
        "from etude.pipeline import run_stage\n"
        "run_stage('plan'), run_stage('adapt', 'v1')\n"
        "print('loaded:', {'torch', 'transformers', 'mlflow'} & set(sys.modules))"
    )
    assert "loaded: set()" in project.command(sys.executable, "-c", program)
