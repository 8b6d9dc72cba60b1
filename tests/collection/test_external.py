"""Stages whose runners, and whose store, are processes that come, go and die."""

import shutil
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

import etude
from tests.support.processes import free_port, wait_until, words_in

# Each attempt says that it has had its reply, and then waits while its gate is shut.
GATED_AGENT = """
import asyncio
from pathlib import Path
from probe_agent import solve

async def gated(task, llm, rollout):
    try:
        reward = await solve(task, llm)
    except Exception:
        return -5.0
    with open("reached", "a") as journal:
        print(rollout.rollout_id, file=journal)
    reached = len(Path("reached").read_text().split())
    while reached > int(Path("gate").read_text() or 0):
        await asyncio.sleep(0.02)
    return reward
"""
COLLECT = (sys.executable, "stages/collect.py", "v1")


class Cluster:
    def __init__(self, project, stack):
        self.project, self._stack = project, stack
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        (project.root / ".env").write_text(f"ETUDE_PORT={self.port}\nETUDE_TOKEN=t0ken-for-tests\n")
        (project.root / "gated.py").write_text(GATED_AGENT)
        project.set(task={"agent": "gated.py:gated"}, runners={"concurrency": 4})
        project.prepare()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(project.root)
            self.let_pass(1000)
            project.stage("collect", "v1")
        self.undisturbed = etude.load("v1", project=project.root)
        for folder in ("_work", "v1"):
            shutil.rmtree(project.files.runs / folder)
        (project.root / "reached").unlink()

    def configure(self, **runners):
        self.project.set(runners={"name": "external", "unresponsive_seconds": 8, **runners})
        self.project.stage("plan")

    def start(self, *command):
        process = subprocess.Popen(command, cwd=self.project.root, env=self.project.environment())
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def let_pass(self, count):
        (self.project.root / "gate").write_text(str(count))

    @property
    def reached(self):
        return words_in(self.project.root / "reached")

    def hold_at(self, count):
        """Returns when `count` have passed the gate, and one runner's four wait at it."""
        self.let_pass(count)
        wait_until(lambda: len(self.reached) >= count + 4)
        return self.reached[count:]

    def check(self, may_repeat):
        """The files are those of an undisturbed run, and only work in progress was done again."""
        found, whole = etude.load("v1", project=self.project.root), self.undisturbed
        columns = ["rollout_id", "task_id", "seed", "status", "reward"]
        assert found.rollouts[columns].equals(whole.rollouts[columns])
        columns = ["rollout_id", "index", "response"]
        assert found.calls[columns].equals(whole.calls[columns])
        assert {name for name, count in Counter(self.reached).items() if count > 1} <= {*may_repeat}
        return found.rollouts.set_index("rollout_id")


@pytest.fixture
def cluster(project):
    with ExitStack() as stack:
        yield Cluster(project, stack)


def test_killing_a_runner_and_the_stores_server_loses_and_doubles_nothing(cluster):
    cluster.configure(store=cluster.url)
    cluster.let_pass(0)
    store, runner = cluster.start("etude", "store"), cluster.start("etude", "runner")
    stage = cluster.start(*COLLECT)
    lost = cluster.hold_at(10)
    runner.kill()
    runner = cluster.start("etude", "runner", "--store", cluster.url)
    cluster.hold_at(25)
    store.kill()
    store.wait()
    # These end while the store is down, and must wait for it.
    cluster.let_pass(35)
    cluster.start("etude", "store")
    handed_back = cluster.hold_at(40)
    runner.terminate()
    assert runner.wait(60) == 0
    cluster.let_pass(1000)
    cluster.start("etude", "runner", "--processes", "1")
    assert stage.wait(180) == 0
    rollouts = cluster.check(may_repeat=lost + handed_back)
    assert (rollouts.attempts[lost] >= 2).all()


@pytest.mark.parametrize("separate_store", [False, True])
def test_runners_outlast_a_killed_stage_and_its_outage_is_never_scored(cluster, separate_store):
    cluster.configure(store=cluster.url if separate_store else None, max_attempts=1)
    cluster.let_pass(0)
    if separate_store:
        cluster.start("etude", "store")
    stage = cluster.start(*COLLECT)
    cluster.start("etude", "runner")
    interrupted = cluster.hold_at(20)
    stage.kill()
    stage.wait()
    cluster.let_pass(1000)
    assert cluster.start(*COLLECT).wait(180) == 0
    cluster.check(may_repeat=interrupted)


def test_a_runner_with_other_code_or_the_wrong_token_is_turned_away(cluster):
    cluster.configure()
    cluster.start(*COLLECT)
    project = cluster.project
    assert "ETUDE_TOKEN" in project.command("etude", "runner", status=2, ETUDE_TOKEN="wrong")
    (project.root / "gated.py").write_text(GATED_AGENT + "\nedited = True\n")
    assert "same code" in project.command("etude", "runner", status=2)
    assert cluster.reached == []
