"""`runners: ray` on real clusters."""

import json
import os
import subprocess
import sys
from collections import Counter

import psutil
import pytest

import etude
from etude.schema.errors import MissingValue, NotInstalled
from tests.support.processes import is_gone, wait_until, words_in

# The folder `MEETING` stands for the outside world: each attempt signs in there, and may be held.
AGENT = """
import asyncio, os
from pathlib import Path
from probe_agent import solve

async def held(task, llm, rollout):
    reward, meeting = await solve(task, llm), Path(os.environ["MEETING"])
    with (meeting / os.environ.get("NODE", "here")).open("a") as journal:
        print(rollout.rollout_id, file=journal)
    while (meeting / "hold").exists():
        await asyncio.sleep(0.05)
    return {
        "reward": reward,
        "in_project": Path("runs").exists() or Path(".env").exists(),
        "has_named": "NAMED" in os.environ,
        "has_unnamed": "UNNAMED" in os.environ,
        "at_home": os.environ["HOME"] == os.environ["USUAL_HOME"],
    }
"""
COLLECT = (sys.executable, "stages/collect.py", "v1")


@pytest.fixture
def meeting(project, tmp_path):
    (folder := tmp_path / "meeting").mkdir()
    (project.root / "held.py").write_text(AGENT)
    (project.root / ".env").write_text(f"MEETING={folder}\nUSUAL_HOME={os.environ['HOME']}\n")
    project.set(
        task={"agent": "held.py:held"},
        runners={"preset": "ray", "concurrency": 4, "unresponsive_seconds": 10},
        tracking={"monitors": []},
    )
    return folder


def test_a_lost_node_costs_only_its_running_attempts(project, meeting, cluster):
    project.set(runners={"env": ["NAMED"]})
    project.commit()
    variables = cluster.variables | {"NAMED": "1", "UNNAMED": "1"}
    project.command("dvc", "repro", "evaluate_v0", **variables)
    for journal in meeting.iterdir():
        journal.unlink()
    (meeting / "hold").touch()
    with subprocess.Popen(
        ["dvc", "repro"], cwd=project.root, env=project.environment(**variables)
    ) as run:
        try:
            wait_until(lambda: all(len(words_in(meeting / n)) == 4 for n in cluster.nodes), 120)
            cluster.kill("worker")
        finally:
            (meeting / "hold").unlink()
    assert run.returncode == 0

    rollouts, calls, _ = etude.load("v1", project=project.root)
    lost = words_in(meeting / "worker")
    attempts = dict(zip(rollouts.rollout_id, rollouts.attempts, strict=True))
    assert attempts == {name: 1 + (name in lost) for name in attempts}
    assert (len(lost), len(attempts), set(rollouts.status)) == (4, 64, {"succeeded"})
    assert Counter(calls.rollout_id) == dict.fromkeys(attempts, 1)
    ledger = project.json("runs/v1/samples/ledger.json")
    assert ledger["requested"] == ledger["trained"] + sum(ledger["left_out"].values()) == 64
    assert ledger["trained"] and project.json("report/metrics.json")["unscored"] == 0
    seen = {"in_project": 0, "has_named": 1, "has_unnamed": 0, "at_home": 0}
    assert all(json.loads(metrics) == seen for metrics in rollouts.metrics)

    (project.root / "kept_back.txt").write_text("The agent reads this.")
    with (project.root / ".gitignore").open("a") as file:
        print("kept_back.txt", file=file)
    project.set(task={"deps": ["kept_back.txt"]})
    assert "keeps back" in project.command("dvc", "repro", status=255, **variables)


def test_a_stages_own_cluster_keeps_to_loopback_and_ends_with_it(project, meeting):
    project.set(runners={"actors": 2})
    project.prepare()
    (meeting / "hold").touch()
    with subprocess.Popen(COLLECT, cwd=project.root, env=project.environment()) as stage:
        try:
            wait_until(lambda: len(words_in(meeting / "here")) > 4, 120)
            family = psutil.Process(stage.pid).children(recursive=True)
            ends = [c.laddr.ip for process in family for c in process.net_connections("tcp")]
            assert "raylet" in {process.name() for process in family}
        finally:
            stage.kill()
    assert {address.removeprefix("::ffff:") for address in ends} == {"127.0.0.1"}
    # One of Ray's agents always takes a minute to end.
    wait_until(lambda: all(is_gone(process.pid) for process in family), 180)
    (meeting / "hold").unlink()
    project.command(*COLLECT)
    rollouts = etude.load("v1", project=project.root).rollouts
    assert [json.loads(metrics)["at_home"] for metrics in rollouts.metrics] == [1] * 64


def test_what_ray_runners_lack_stops_the_plan(project, meeting, monkeypatch):
    project.set(runners={"env": ["NOT_SET"]})
    with pytest.raises(MissingValue, match=r"line \d+.*NOT_SET"):
        project.stage("plan")
    project.set(runners={"env": []})
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(NotInstalled, match="`ray`"):
        project.stage("plan")
