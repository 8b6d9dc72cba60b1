"""A sampler's replicas on a real cluster."""

import json
import sys

import torch

import etude
from tests.algorithms.test_learning import state

# The first rollout of round 2 kills the replica on its own node.
AGENT = """
import os
from pathlib import Path
import psutil
from probe_agent import solve as probe

async def solve(task, llm, rollout):
    if rollout.round == 2 and "VICTIM" in os.environ and not Path(os.environ["VICTIM"]).exists():
        family = psutil.Process().parent().children()
        [replica] = [p for p in family if "ReplicaActor" in " ".join(p.cmdline())]
        Path(os.environ["VICTIM"]).write_text(str(replica.pid))
        replica.kill()
    return await probe(task, llm)
"""


def test_rounds_on_replicas_give_the_weights_of_one_process_though_a_replica_dies(
    project, cluster, tmp_path
):
    (project.root / "killer.py").write_text(AGENT)
    on_ray = {"preset": "ray", "actors": 1, "concurrency": 1, "env": ["VICTIM"]}
    project.set(
        task={"agent": "killer.py:solve"},
        runners={"concurrency": 1},
        collect={"tasks": 4},
        train={"online_steps": 4},
        versions={"spread": {"from": "v0", "runners": on_ray, "sampler": {"replicas": 2}}},
    )
    variables = cluster.variables | {"VICTIM": str(tmp_path / "victim")}
    project.command(sys.executable, "stages/plan.py", **variables)
    for stage in ("tasks", "setup"):
        project.stage(stage)
    project.make("v1")
    for stage in ("collect", "adapt", "train"):
        said = project.command(sys.executable, f"stages/{stage}.py", "spread", **variables)

    assert said.count("Starting 2 replicas") == said.count("Starting 1 Ray runners") == 1
    assert "was lost" in said and (tmp_path / "victim").exists()
    # Not to the bit, since each replica has cached other prefixes, and rounds in its own way.
    torch.testing.assert_close(state(project, "spread"), state(project, "v1"), atol=1e-4, rtol=0)
    rollouts, calls, _ = etude.load("spread", project=project.root)
    alone = etude.load("v1", project=project.root).calls
    assert calls.response.equals(alone.response) and calls.weights_id.nunique() == 4
    assert set(rollouts.attempts) == {1}
    rows = rollouts.merge(calls, on="rollout_id")
    rows["replica"] = rows.sampling.map(lambda text: json.loads(text)["replica"])
    assert set(rows.groupby("group_id").replica.nunique()) == {1}
    assert rows[rows["round"] < 2].replica.value_counts().to_dict() == {0: 32, 1: 32}
