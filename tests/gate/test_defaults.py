"""Nights of `etude.tune` on default settings, with an agent whose skill its prompt names."""

import json
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient

import etude
from etude.cli.main import main
from etude.gate.decision import Decision
from etude.schema.errors import NotFound, TooManyErrors
from etude.schema.layout import Project
from etude.schema.resources import read_resources
from etude.schema.tables import TASKS as TABLE
from tests.support.stage import chat

TASKS = [{"n": n} for n in range(300)]


def skilled(task, prompt: etude.PromptTemplate):
    """The file is one that no fingerprint covers."""
    world = Path("world").read_text() if Path("world").exists() else "1"
    return float(task["n"] % 10 < int(prompt.template) * float(world))


def propose(store, held_out, options):
    store.wait(store.enqueue(held_out[:2]))
    return {"prompt": etude.PromptTemplate(options["text"])} if options["text"] else None


@pytest.fixture
def night(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)

    def run(text, agent=skilled, tasks=TASKS, given="1", function=propose, **more):
        algorithm = {"preset": "custom", "function": function, "options": {"text": text}}
        settings = {"model": tiny_model(), "steps": 1, "monitor": "none", "algorithm": algorithm}
        resources = {"prompt": etude.PromptTemplate(given)}
        result = etude.tune(agent, train=tasks, resources=resources, **settings | more)
        return result, Decision.read(result.folder / "report")

    return run


def template(checkpoint):
    return read_resources(checkpoint)["prompt"].template


def tasks_of(result, split):
    return {task.fields["n"] for task in TABLE.read(Project(results=result.folder).tasks(split))}


def test_the_champion_is_scored_in_the_world_that_the_candidate_meets(night):
    Path("world").write_text("0.5")
    assert night("10")[1].outcome == "passed"
    Path("world").write_text("1")
    result, decision = night("8")
    assert (decision.outcome, result.report["baseline_reward"]) == ("refused", 1)
    assert template(result.checkpoint) == "10"
    assert template(result.checkpoint_of("v1")) == "8"
    main(["export", "prompt", "shipped", "--project", str(result.folder)])
    assert Path("shipped").read_text() == "10\n"
    [replaced] = result.folder.glob("runs/_replaced/train@v1-*/checkpoint")
    assert template(replaced) == "10"


def test_a_start_whose_old_score_is_too_high_keeps_no_version_from_its_try(night):
    assert night("2", given="5")[1].outcome == "refused"
    Path("world").write_text("0.3")
    assert night("15", given="5")[1].try_number == 1


def test_a_try_that_was_cut_short_scores_both_sides_again(night):
    def agent(task, rollout, prompt: etude.PromptTemplate):
        if rollout.split == "test" and Path("outage").exists():
            if prompt.template == "8":
                raise ConnectionError("the database is down")
            return 0.0
        return skilled(task, prompt) * (rollout.split == "test" or prompt.template == "8")

    Path("outage").touch()
    with pytest.raises(TooManyErrors, match="the database is down"):
        night("8", agent, given="10")
    Path("outage").unlink()
    result, decision = night("8", agent, given="10")
    assert (decision.outcome, decision.try_number, result.report["baseline_reward"]) == (
        "refused",
        1,
        1,
    )


def test_nothing_unproven_is_handed_over_unless_it_is_named(night, capfd):
    def refusals(result, why):
        for command in (["export", "prompt", "out"], ["serve"]):
            with pytest.raises(SystemExit, match="2"):
                main([*command, "--project", str(result.folder)])
            assert f"{why}. To take one that is not proven better, name" in capfd.readouterr().err

    result, _ = night("2", config={"gate": {"margin": 0.5}})
    with pytest.raises(NotFound, match=r'checkpoint_of\("v1"\)'):
        _ = result.checkpoint
    refusals(result, "no version has passed the gate")
    manual = {"gate": {"promote": "manual"}}
    night("10", config=manual)
    result, _ = night("0", config=manual)
    assert template(result.checkpoint) == "10"
    main(["export", "prompt", "waiting", "--project", str(result.folder)])
    assert Path("waiting").read_text() == "10\n"
    for command in ("promote", "rollback"):
        main([command, "--project", str(result.folder)])
    refusals(result, "what passed the gate was rolled back")


def test_a_slice_that_falls_is_named_everywhere(night):
    def agent(task, prompt: etude.PromptTemplate):
        return float((task["intent"] == "<refund>") == (prompt.template == "1"))

    tasks = [{"n": n, "intent": "other" if n % 10 else "<refund>"} for n in range(400)]
    result, decision = night("2", agent, tasks, monitor="mlflow")
    assert decision.outcome == "refused"
    assert "the slice 'intent: <refund>' fell from 1.000 to 0.000" in decision.reason
    page = (result.folder / "report/index.html").read_text()
    assert "is worse on the slice &#39;intent: &lt;refund&gt;" in page
    assert "<th>intent: &lt;refund&gt;</th>" in page
    client = MlflowClient(f"sqlite:///{result.folder.parent}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("default").experiment_id])
    [run] = [run.data for run in runs if "gate.fallen_slices" in run.data.tags]
    assert run.tags["gate.fallen_slices"] == "intent: <refund>"
    assert run.metrics["slices/intent/_refund_/gain"] == -1


def test_with_costs_a_failure_loses_in_training_and_on_validation(night):
    def agent(task, prompt: etude.PromptTemplate):
        if prompt.template == "quit":
            raise etude.PolicyFailure("gave up")
        return -5.0

    def search(store, held_out, options):
        tried = [store.publish({"prompt": etude.PromptTemplate(text)}) for text in ("1", "quit")]
        found = store.wait([i for n in tried for i in store.enqueue(held_out[:1], resources=n)])
        Path("seen").write_text(json.dumps([rollout.reward for rollout in found]))

    result, decision = night("", agent, function=search)
    assert json.loads(Path("seen").read_text()) == [-5, -5.5]
    assert sorted(etude.load("v1", project=result.folder).rollouts.reward) == [-5.5, -5]
    assert (result.best, decision.validation) == ("v0", {"v0": -5, "v1": -5.5})


def test_a_reward_seen_in_training_on_an_earlier_night_widens_the_range(night):
    def agent(task, rollout, prompt: etude.PromptTemplate):
        return -50 if rollout.split == "train" and Path("stray").exists() else skilled(task, prompt)

    assert night("6", agent, experiment="calm")[1].outcome == "passed"
    Path("stray").touch()
    night("0", agent)
    Path("stray").unlink()
    decision = night("6", agent)[1]
    assert decision.outcome == "refused"
    assert "seen rewards from -50 to 1, which gate.reward_range [0, 1] rules out" in decision.reason
    # And the other experiment's try on these tasks counts.
    assert decision.try_number == 2


def test_a_start_from_elsewhere_is_never_tested_on_what_it_was_shown(night):
    def reads_all(tasks, options):
        return {"prompt": etude.PromptTemplate(options["text"])}

    first, _ = night("2", function=reads_all, project="elsewhere", config={"data": {"seed": 1}})
    shutil.copytree(first.checkpoint_of("v1"), "copied")
    renamed = [{"n": n, "source": "crm"} for n in range(400)]
    result, decision = night("10", tasks=renamed, config={"start": "copied"})
    assert decision.outcome == "passed"
    later, _ = night("", tasks=renamed, config={"start": "champion", "data": {"seed": 2}})
    for run in (result, later):
        assert not (tasks_of(run, "test") | tasks_of(run, "val")) & tasks_of(first, "train")


def test_an_edited_prompt_replaces_the_champions_and_an_unedited_one_does_not(night):
    night("6")
    onwards = {"config": {"start": "champion"}}
    assert template(night("", **onwards)[0].checkpoint_of("v0")) == "6"
    result, decision = night("", given="10", **onwards)
    assert (decision.outcome, result.report["baseline"]) == ("passed", "champion")
    assert template(result.checkpoint) == "10"


@pytest.mark.parametrize(("limit", "outcome"), [({}, "refused"), ({"max_tokens": 256}, "passed")])
def test_beating_a_start_that_the_default_limit_cut_off_proves_nothing(night, limit, outcome):
    def agent(llm, rollout, prompt: etude.PromptTemplate):
        if prompt.template == "1" and rollout.split == "test":
            return float(chat(llm).choices[0].finish_reason == "stop")
        return float(prompt.template == "2")

    evaluate = {"test_tasks": 12, "val_tasks": 2} | limit
    decision = night("2", agent, config={"evaluate": evaluate})[1]
    assert decision.outcome == outcome
    assert ("do not count" in decision.reason) == (outcome == "refused")


def test_what_was_stored_before_tasks_and_checkpoints_were_described_still_protects(night):
    first, _ = night("6")
    trained = set(etude.load("v1", project=first.folder).rollouts.task_id)
    tested = tasks_of(first, "test")
    shutil.rmtree(first.folder / "history/tasks")
    later, decision = night("10", tasks=[task | {"source": "crm"} for task in TASKS])
    assert (tasks_of(later, "test"), decision.try_number) == (tested, 2)
    assert trained <= {t.task_id for t in TABLE.read(Project(results=later.folder).tasks("train"))}

    shutil.copytree(later.checkpoint_of("v1"), "copied")
    Path("copied/provenance.json").unlink()
    config = {"start": "copied", "data": {"seed": 1}}
    grown = [{"n": n, "source": "crm"} for n in range(600)]
    other, _ = night("", tasks=grown, experiment="other", config=config)
    assert not tasks_of(other, "test") & tasks_of(later, "train")


def test_a_start_from_the_environment_is_planned_as_its_reference(night, monkeypatch):
    shutil.copytree(night("")[0].checkpoint_of("v0"), "private-start-7391")
    monkeypatch.setenv("START", "private-start-7391")
    result, _ = night("", config={"start": "${oc.env:START}"})
    plans = [path.read_text() for path in result.folder.glob("runs/plan/**/*.json")]
    assert plans
    assert not any("private-start" in plan for plan in plans)


def test_a_large_test_says_what_it_could_prove_and_stops_once_that_is_clear(night, caplog):
    def agent(task, rollout, prompt: etude.PromptTemplate):
        number = task["n"]
        return float(number % 10 < 5 or number % 100 < int(prompt.template))

    tasks, few = [{"n": n} for n in range(2000)], {"config": {"evaluate": {"val_tasks": 60}}}
    result, decision = night("60", agent, tasks, **few)
    assert "400 test tasks can prove a gain of about 0.10 at try 1, and 0.14" in caplog.text
    assert (decision.outcome, result.report["test_tasks"]) == ("passed", 200)
    assert "stopped 200 tasks early" in (result.folder / "report/index.html").read_text()
    result, decision = night("68", agent, tasks, **few)
    [trial] = decision.trials
    assert (decision.outcome, result.report["test_tasks"], trial.unseen) == ("passed", 400, 0)
    assert trial.risk == pytest.approx(0.95 * 0.025)
    rollouts = etude.load("champion", project=result.folder, split="test").rollouts
    assert rollouts.task_id.nunique() == len(rollouts) == 400


def test_a_slice_that_is_forgotten_by_small_steps_is_refused(night):
    def agent(task, prompt: etude.PromptTemplate):
        step = int(prompt.template)
        if task["intent"] == "refund":
            return float(task["n"] >= 4 * (step - 1))
        return float(task["n"] % 10 < 3 * step)

    def rows(numbers):
        return [{"n": n, "intent": "refund" if n % 100 < 20 else "other"} for n in numbers]

    given = {"tasks": rows(range(230, 260)), "val": rows(range(120, 130)), "test": rows(range(80))}
    first, second = (night(text, agent, **given)[1] for text in "23")
    assert (first.outcome, second.outcome) == ("passed", "refused")
    assert "'intent: refund' fell from 1.000 under " in second.reason
    assert "to 0.600 on 20 tasks" in second.reason
