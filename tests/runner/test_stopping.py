"""Agents that hang or crash, and runners that leave or die."""

import asyncio
import ctypes
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import etude
from etude.runner.agent.command import CommandAgent
from etude.schema.errors import InvalidCode
from etude.schema.records import Status
from tests.support.processes import is_gone, wait_until, words_in
from tests.support.stage import recording_gateway, run_agent


@pytest.fixture
def impatient(policy, tmp_path):
    with recording_gateway(tmp_path / "s.db", policy, timeout_seconds=2, max_attempts=1) as store:
        yield store


def spin(stopped):
    try:
        while True:
            time.sleep(0.01)
    finally:
        stopped.set()


def test_a_sync_agent_is_stopped_at_its_deadline(impatient):
    stopped = threading.Event()
    [found] = run_agent(impatient, lambda: spin(stopped))
    assert (found.rollout.status, stopped.wait(60)) == (Status.TIMED_OUT, True)


def test_an_async_agent_that_blocks_the_loop_is_stopped_and_the_next_one_runs(impatient):
    stopped = threading.Event()

    async def agent(task):
        return 1.0 if task["n"] else spin(stopped)

    found = run_agent(impatient, agent, 2, concurrency=1)
    assert [t.rollout.status for t in found] == [Status.TIMED_OUT, Status.SUCCEEDED]


def test_a_worker_that_hangs_or_crashes_is_killed_and_replaced(impatient, tmp_path):
    def agent(task):
        Path(tmp_path, str(task["n"])).write_text(str(os.getpid()))
        print("an agent may print")
        if task["n"] == 0:
            re.fullmatch("(a*)*b", "a" * 100)
        if task["n"] == 1:
            ctypes.string_at(0)
        etude.emit_reward(0.5)

    found = [t.rollout for t in run_agent(impatient, agent, 4, processes=1)]
    assert [r.status for r in found[:2]] == [Status.TIMED_OUT, Status.ERRORED]
    assert "killed by signal 11" in found[1].error
    assert [r.reward for r in found] == [None, None, 0.5, 0.5]
    pids = [(tmp_path / str(n)).read_text() for n in range(4)]
    assert len({*pids[:3], str(os.getpid())}) == 4
    assert pids[2] == pids[3]
    assert all(map(is_gone, pids))


def test_an_agent_that_cannot_reach_a_worker_is_refused(staged):
    lock = threading.Lock()
    with pytest.raises(InvalidCode, match="worker process"):
        run_agent(staged, lambda: lock.locked(), processes=1)


def test_a_hung_command_ends_with_all_that_it_started(impatient, tmp_path):
    [found] = run_agent(impatient, CommandAgent("sleep 600 & echo $$ $! > pids; wait", tmp_path))
    assert found.rollout.status is Status.TIMED_OUT
    shell, sleeper = words_in(tmp_path / "pids")
    assert wait_until(lambda: is_gone(shell) and is_gone(sleeper))


def test_a_killed_runner_leaves_no_process_behind(tmp_path):
    with etude.open_store(tmp_path / "s.db") as store:
        store.publish({"llm": etude.LLM("http://127.0.0.1:1/v1", "never-called")})
        store.enqueue([{}])
    script = (
        "import etude; list(etude.Runner('sleep 600 & echo $$ $! > pids; wait', 's.db').iter())"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as runner:
        try:
            shell, sleeper = wait_until(lambda: words_in(tmp_path / "pids"))
        finally:
            runner.kill()
    assert wait_until(lambda: is_gone(shell) and is_gone(sleeper))


def test_cancelling_a_rollout_stops_its_agent(staged):
    stopped = threading.Event()

    def agent(rollout):
        staged.cancel([rollout.rollout_id])
        spin(stopped)

    staged.enqueue([{}])
    assert list(etude.Runner(agent, staged).iter(idle_seconds=0)) == []
    assert stopped.wait(60)
    assert [rollout.status for rollout in staged.query()] == [Status.CANCELLED]


def test_a_runner_that_leaves_hands_back_its_work_at_no_cost(staged):
    began = threading.Event()

    def agent(task):
        if task["slow"]:
            began.set()
            spin(threading.Event())
        return float(began.wait(60))

    ids = staged.enqueue([{"slow": True}, {"slow": False}])
    for _ in etude.Runner(agent, staged).iter():
        break
    assert [rollout.status for rollout in staged.get(ids)] == [Status.QUEUED, Status.SUCCEEDED]
    assert [r.reward for r in etude.Runner(lambda: 2, staged).iter(idle_seconds=0)] == [2]


def test_an_async_agent_that_is_blocked_for_good_costs_the_others_nothing(impatient):
    never = threading.Event()

    async def block():
        never.wait()

    async def agent(task):
        if task["n"] == 2:
            await asyncio.create_task(block())
        await asyncio.sleep(0.2)
        return 1.0

    try:
        found = run_agent(impatient, agent, 6)
    finally:
        never.set()
    assert [t.rollout.reward for t in found] == [1, 1, None, 1, 1, 1]
    assert found[2].rollout.status is Status.TIMED_OUT
