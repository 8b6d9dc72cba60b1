"""Projects that run the real stages on a tiny model, and skip those that are up to date."""

import shutil

import pytest

from etude.gate.decision import Decision
from etude.history.folder import History
from etude.pipeline.executors.local import LocalExecutor
from tests.support.listener import listening_for_posts
from tests.support.projects import ProbeProject

AGENT = """
import itertools, os

WANTED = set("0123456789")


def generate(split, seed):
    return ({"question": f"{split} {seed % 997} {number}"} for number in itertools.count())


async def solve(task, llm):
    from etude.agents.client import connect

    if journal := os.environ.get("PROBE_JOURNAL"):
        with open(journal, "a") as file:
            print(task["question"].split()[0], file=file)
    async with connect(llm) as client:
        messages = [{"role": "user", "content": task["question"]}]
        reply = await client.chat.completions.create(model=llm.model, messages=messages)
    text = reply.choices[0].message.content or ""
    if os.environ.get("PROBE_DRIFT"):
        return 0.0
    return {"reward": float(text in WANTED), "digit": text.isdigit()}
"""


class GatedProject(ProbeProject):
    def __init__(self, root, model):
        super().__init__(root, model)
        self.history = History.of(self.files)
        (root / "agent.py").write_text(AGENT)
        self.set(
            task={"agent": "agent.py:solve", "generator": "agent.py:generate"},
            collect={"group_size": 16},
            train={"lr": 0.01, "epochs": 2},
            evaluate={"test_tasks": 40},
            tracking={"monitors": []},
        )

    def run(self):
        """The gate's decision."""
        LocalExecutor(self.files).run()
        return Decision.read(self.files.report)

    def prefer(self, characters):
        """Changes the judge."""
        (self.root / "agent.py").write_text(AGENT.replace("0123456789", characters))
        self.__exit__()

    @property
    def champion(self):
        return (held := self.history.champion) and held.card.id

    @property
    def kinds(self):
        return [event.kind for event in self.history.events()]


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory, tiny_model):
    """Its v1 has passed the gate, and waits."""
    with GatedProject(tmp_path_factory.mktemp("gate") / "project", tiny_model()) as project:
        project.set(gate={"promote": "manual"})
        project.commit()
        assert project.run().outcome == "passed"
    return project.root


@pytest.fixture
def waiting(trained_once, tmp_path, tiny_model, monkeypatch):
    with GatedProject(tmp_path / "project", tiny_model()) as project:
        project.set(gate={"promote": "manual"})
        shutil.copytree(trained_once, project.root, dirs_exist_ok=True)
        monkeypatch.chdir(project.root)
        yield project


@pytest.fixture
def promoted(waiting):
    waiting.set(gate={"promote": "auto"})
    waiting.run()
    return waiting


@pytest.fixture
def journal(tmp_path, monkeypatch):
    """A function that gives the splits of the rollouts since it was last called."""
    monkeypatch.setenv("PROBE_JOURNAL", str(path := tmp_path / "journal"))

    def take():
        splits = path.read_text().split() if path.exists() else []
        path.unlink(missing_ok=True)
        return {split: splits.count(split) for split in splits}

    return take


@pytest.fixture
def webhook():
    with listening_for_posts() as server:
        yield server
