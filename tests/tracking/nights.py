"""A project whose first two nights each make a champion, and ways to read MLflow back."""

import socket
import subprocess
from contextlib import contextmanager

from mlflow import MlflowClient

from etude.config.plans import TrackPlan
from etude.history.folder import History
from etude.pipeline.executors.local import LocalExecutor
from tests.support.projects import ProbeProject

AGENT = """
import itertools

import etude
from etude.agents.client import ask, connect


def generate(split, seed):
    return ({"question": f"{split} {number}"} for number in itertools.count())


async def solve(task, llm):
    async with connect(llm) as client:
        reply = await ask(client, llm, [{"role": "user", "content": task["question"]}])
    with etude.trace("look up", reply=reply):
        return float(reply in set("WANTED"))
"""


class NightlyProject(ProbeProject):
    def __init__(self, root, model):
        super().__init__(root, model)
        self.history = History.of(self.files)
        self.uri = f"sqlite:///{root / 'mlflow.db'}"
        self.set(
            task={"agent": "agent.py:solve", "generator": "agent.py:generate"},
            collect={"group_size": 16},
            train={"lr": 0.01, "epochs": 2},
            evaluate={"test_tasks": 40, "temperature": 1.0},
        )

    def reward(self, characters):
        (self.root / "agent.py").write_text(AGENT.replace("WANTED", characters))
        self.__exit__()

    def run(self):
        LocalExecutor(self.files).run()

    def track_with(self, **tracking):
        """Changes the last run's plan: planning again would begin the next night."""
        self.set(tracking=tracking)
        plan = TrackPlan.read(path := self.files.plan("track"))
        plan.model_copy(update={"tracking": plan.tracking.model_copy(update=tracking)}).write(path)

    @property
    def champion(self):
        return (held := self.history.champion) and held.card.id

    @property
    def promoted(self):
        return [event.version for event in self.history.events() if event.kind == "promoted"]


class Store:
    def __init__(self, uri):
        self.client = MlflowClient(uri, uri)

    def runs(self, parent=None, experiment="etude"):
        """The parents, or one's children, from the oldest on."""
        experiment_id = self.client.get_experiment_by_name(experiment).experiment_id
        runs = self.client.search_runs([experiment_id], order_by=["start_time ASC"])
        wanted = parent and parent.info.run_id
        return [run for run in runs if run.data.tags.get("mlflow.parentRunId") == wanted]

    def curve(self, run, metric):
        points = self.client.get_metric_history(run.info.run_id, metric)
        return sorted((point.step, point.value) for point in points)

    def traces(self, run):
        return self.client.search_traces(locations=[run.info.experiment_id], run_id=run.info.run_id)

    def files(self, run):
        return {file.path for file in self.client.list_artifacts(run.info.run_id, "checkpoint")}

    def registered(self, model="etude"):
        versions = self.client.search_model_versions(f"name = '{model}'")
        return sorted(versions, key=lambda version: int(version.version))

    def champion(self, model="etude"):
        number = self.client.get_registered_model(model).aliases.get("champion")
        return number and self.client.get_model_version(model, str(number)).tags["version_id"]

    def move_alias(self, number):
        self.client.set_registered_model_alias("etude", "champion", str(number))

    def everything(self):
        runs = [run for parent in self.runs() for run in (parent, *self.runs(parent))]
        return [version.version for version in self.registered()], {
            run.info.run_id: (
                self.curve(run, "val/reward"),
                self.curve(run, "train/loss"),
                sorted((t.info.trace_id, len(t.info.assessments)) for t in self.traces(run)),
            )
            for run in runs
        }


@contextmanager
def nothing_listening():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@contextmanager
def etude_ui(project):
    """The URL that it prints."""
    options = {"cwd": project.root, "env": project.environment(), "stdout": subprocess.PIPE}
    with subprocess.Popen(["etude", "ui", "--port", "0"], text=True, **options) as command:
        try:
            yield next(line for line in command.stdout if "MLflow is at" in line).split()[-1]
        finally:
            command.terminate()
    assert command.returncode == 0
