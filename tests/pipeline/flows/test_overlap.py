"""Who may use a project, with the real DVC and stages that only wait or fail."""

import shutil
import signal

import pytest
import yaml
from filelock import FileLock

import etude
from etude.pipeline.lock import project_lock
from etude.schema.errors import NotFound, ProjectBusy
from etude.schema.layout import Project
from tests.pipeline.flows.projects import PATIENCE, OrderedProject, stages_run
from tests.support.processes import is_gone, wait_until

WAIT = "echo $$ > runs/hanging; while test -e runs/order; do sleep 0.1; done"


@pytest.fixture
def project(tmp_path, tiny_model, webhook):
    """`plan`, and then a stage of the user's own, during which no stage of Etude's is running."""
    project = OrderedProject(tmp_path / "project", tiny_model(), webhook)
    plan = yaml.safe_load((project.root / "dvc.yaml").read_text())["stages"]["plan"]
    # With no `deps`, DVC's own locks keep nobody out.
    stages = {"plan": plan, "own": {"cmd": WAIT, "always_changed": True}}
    (project.root / "dvc.yaml").write_text(yaml.safe_dump({"stages": stages}, sort_keys=False))
    project.commit()
    project.take_failures()
    return project


@pytest.mark.parametrize(("first", "name"), [("dvc repro", "dvc"), ("etude run", "etude run")])
def test_a_second_run_is_refused_until_the_first_is_killed(project, first, name):
    with project.ordered("hang"), project.in_background(*first.split()) as holder:
        [stage] = project.hanging()
        refusal = f"in use by {name} (process {holder.pid}, since "
        before = project.snapshot(), (project.root / "params.yaml").read_text()
        assert refusal in project.command("etude", "run", "--save", "seed=1", status=5)
        assert refusal in project.command("dvc", "repro", status=255)
        assert (project.snapshot(), (project.root / "params.yaml").read_text()) == before
        holder.kill()
        holder.wait()
        if first == "etude run":
            wait_until(lambda: is_gone(stage))
        with project_lock(project.files, "the next"):
            pass
    assert project.take_failures() == []


def test_ctrl_c_ends_the_stage_and_is_no_failure(project):
    with project.ordered("hang"), project.in_background("etude", "run") as run:
        [stage] = project.hanging()
        run.send_signal(signal.SIGINT)
        assert run.wait(PATIENCE) == 130
        wait_until(lambda: is_gone(stage))
    assert project.take_failures() == []


def test_an_experiment_in_a_copy_runs_beside_a_claim(project):
    with project_lock(project.files, "a flow"):
        output = project.command("dvc", "exp", "run", "--temp", "plan")
    assert "Planned v1" in output


def test_dvcs_lock_is_waited_for_and_then_a_passing_fault(project):
    (locks := project.root / ".dvc/tmp").mkdir()
    with FileLock(locks / "lock"):
        assert "another dvc command holds up plan" in project.command("etude", "run", status=4)
    assert stages_run(project.command("etude", "run")) == ["plan", "own"]


@pytest.mark.parametrize(("command", "status"), [("dvc repro", 255), ("etude run", 2)])
def test_a_failure_is_shown_and_announced_once(project, command, status):
    project.set(task={"agent": "absent.py:solve"})
    output = project.command(*command.split(), status=status)
    assert output.count("etude: params.yaml, line 2: absent.py ") == 1
    [failure] = project.take_failures()
    assert "absent.py" in failure


def test_an_overridden_webhook_hears_of_the_failure(project, webhook):
    project.set(gate={"webhook": None})
    project.command("etude", "run", f"gate.webhook={webhook.url}", "task.deps=[absent]", status=2)
    assert len(project.take_failures()) == 1


def test_a_stage_of_the_users_that_fails_is_no_passing_fault(project):
    path = project.root / "dvc.yaml"
    content = yaml.safe_load(path.read_text())
    content["stages"] = {"own": {"cmd": "exit 4"}}
    path.write_text(yaml.safe_dump(content))
    assert "the stage own exited with status 4" in project.command("etude", "run", status=1)


def test_a_passing_fault_stays_one_when_its_stage_cannot_leave_the_reason(project):
    (project.root / "stages/plan.py").write_text("raise SystemExit(4)")
    assert "the stage plan exited with status 4" in project.command("etude", "run", status=4)


def test_a_folder_that_is_no_project_gets_one_message(project):
    shutil.rmtree(project.root / ".dvc")
    assert "`etude init`" in project.command("etude", "run", status=2)
    (project.root / "dvc.yaml").unlink()
    assert "dvc.yaml" in project.command("etude", "run", status=2)


def test_tune_is_refused_too_and_announces_its_failure(tmp_path, tiny_model, webhook, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tasks = [{"question": str(number)} for number in range(40)]

    def tune():
        config = {"gate": {"webhook": webhook.url}, "task": {"deps": ["absent"]}}
        etude.tune(lambda task, llm: 0.0, train=tasks, model=tiny_model(), config=config)

    webhook.posts.clear()
    files = Project(tmp_path, tmp_path / "experiments/default")
    with project_lock(files, "a script"), pytest.raises(ProjectBusy, match="a script"):
        tune()
    assert webhook.posts == []
    with pytest.raises(NotFound, match="absent"):
        tune()
    assert [post["event"] for post in webhook.posts] == ["failed"]
