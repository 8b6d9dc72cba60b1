"""A whole run whose settings come from the environment, and all the files that it leaves."""

import asyncio
import json
import os
from pathlib import Path

import pandas as pd
import pytest

import etude
from etude.config.overrides import changed_params, read_overrides
from etude.config.plans import EvaluatePlan
from etude.history.card import StoredVersion
from etude.runner.agent.command import CommandAgent
from etude.schema.errors import MissingValue
from etude.schema.layout import Project
from etude.schema.resources import EnvAwareTemplate, read_resources
from tests.support.stage import chat

PASSWORD = "made-up-pass-7391"
URL = f"postgresql://app:{PASSWORD}@db.example/orders"
TENANT = "tenant-of-5512"


class Agent:
    def __init__(self, database, retries):
        self.database, self.retries = database, retries

    def training_rollout(self, task, llm, prompt):
        assert (self.database, self.retries) == (os.environ["DATABASE_URL"], 3)
        assert TENANT in prompt.template
        with etude.trace("connect", to=self.database, password=PASSWORD):
            chat(llm, [{"role": "user", "content": prompt.template + PASSWORD}], max_tokens=1)
        if not prompt.template.startswith("new"):
            raise etude.PolicyFailure(f"{self.database} refused {PASSWORD} for {TENANT}")
        return 1.0


@etude.algorithm
def propose(store, held_out, options):
    store.wait(store.enqueue(held_out[:2]))
    store.publish({"prompt": etude.PromptTemplate(f"new {options['tenant']}")})


def holding(folder, *values):
    def content(path):
        is_table = path.suffix == ".parquet"
        return pd.read_parquet(path).to_csv().encode() if is_table else path.read_bytes()

    files = filter(Path.is_file, folder.rglob("*"))
    return [path for path in files if any(value.encode() in content(path) for value in values)]


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setattr("etude.schema.variables._read", {})
    for name, value in {"DATABASE_URL": URL, "TENANT": TENANT, "N": "3"}.items():
        monkeypatch.setenv(name, value)


def test_a_run_uses_the_values_and_leaves_only_references(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENDPOINT", served.base_url)
    monkeypatch.setenv("SERVED", served.api_key)
    endpoint = {"base_url": "${oc.env:ENDPOINT}", "model": "tiny", "api_key": "${oc.env:SERVED}"}
    result = etude.tune(
        Agent,
        train=[{"n": n} for n in range(70)],
        algorithm={"preset": "custom", "function": propose},
        steps=1,
        monitor="mlflow",
        config={
            # The URL itself, as Python code is apt to pass it.
            "task": {"options": {"database": URL, "retries": "${oc.decode:${oc.env:N}}"}},
            "algorithm": {"options": {"tenant": "${oc.env:TENANT}"}},
            "sampler": {"preset": "openai", **endpoint},
            "resources": {"prompt": {"template": "old ${oc.env:TENANT}"}},
            "evaluate": {"val_tasks": 4, "test_tasks": 24},
            "runners": {"processes": 1},
        },
    )
    assert holding(tmp_path, PASSWORD, TENANT, served.base_url) == []
    failure = etude.load("v1", project=result.folder).rollouts.error[0]
    assert failure == "${oc.env:DATABASE_URL} refused [secret] for ${oc.env:TENANT}"
    champion = next(
        held
        for held in map(StoredVersion.read, result.folder.glob("history/versions/*"))
        if held.card.name == "v1"
    )
    assert champion.card.sampler.base_url == served.base_url
    assert read_resources(champion.verified()) == {"prompt": etude.PromptTemplate(f"new {TENANT}")}

    for name in ("DATABASE_URL", "ENDPOINT"):
        monkeypatch.delenv(name)
    plan = EvaluatePlan.read(Project(tmp_path, result.folder).plan("evaluate"))
    assert plan.model.path == "tiny"
    with pytest.raises(MissingValue, match="ENDPOINT"):
        _ = StoredVersion.read(champion.folder).card.sampler.base_url


def test_a_new_value_reruns_what_an_edit_of_its_setting_would(project, monkeypatch):
    def planned(**changes):
        for name, value in changes.items():
            monkeypatch.setenv(name, value)
        project.stage("plan")
        files = project.files.plans.rglob("*.json")
        return {
            path.stem: json.loads(path.read_text()) for path in files if ".full" not in path.name
        }

    def rerun_by(**changes):
        before, after = planned(), planned(**changes)
        return {stage for stage in after if after[stage] != before[stage]}

    monkeypatch.setenv("EPOCHS", "3")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", URL)
    project.set(
        task={"agent": None, "command": "echo 1 # ${oc.env:TENANT}"},
        train={"epochs": "${oc.env:EPOCHS}"},
        runners={"concurrency": "${oc.env:N}"},
        tracking={"uri": "${oc.env:DATABASE_URL}"},
    )
    assert rerun_by(N="4") == set()
    assert rerun_by(EPOCHS="4") == {"train", "report", "track"}
    assert rerun_by(TENANT="other") >= {"evaluate", "collect", "report", "track"}
    assert planned()["track"]["params"]["train.epochs"] == "${oc.env:EPOCHS}"
    assert holding(project.root, PASSWORD, TENANT) == []


def test_a_command_is_given_the_text_of_its_templates(tmp_path):
    resources = {"prompt": EnvAwareTemplate.of("For ${oc.env:TENANT}", "jinja")}
    command, llm = (
        CommandAgent('echo "$ETUDE_RESOURCES"', tmp_path),
        etude.LLM("http://127.0.0.1:1", "m"),
    )
    printed = asyncio.run(command.run({}, llm, resources))
    assert json.loads(printed) == {"prompt": {"template": f"For {TENANT}", "engine": "jinja"}}


def test_an_override_that_a_shell_has_expanded_is_kept_as_a_reference(project):
    params = changed_params(project.root, read_overrides([f"task.options.db={URL}"]), None)
    assert params.values["task"]["options"] == {"db": "${oc.env:DATABASE_URL}"}
