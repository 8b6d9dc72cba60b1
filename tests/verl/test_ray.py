"""verl on two Ray nodes, which cannot see the checkpoints, against verl under torchrun."""

import sys

import pytest
import torch

import etude
from etude.config.settings import RunnerSettings
from etude.engines.verl.ray_ranks import open_verl_on_ray
from etude.engines.verl.trainer import open_verl
from etude.schema.errors import Killed, NotEnoughHardware
from etude.schema.files import read_jsonl
from tests.support.cluster import two_nodes
from tests.verl.test_trainer import gradients_in, make_job, samples_for  # noqa: F401


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    with two_nodes(hidden=tmp_path) as started:
        for name, value in started.variables.items():
            monkeypatch.setenv(name, value)
        yield started


def test_the_gradient_is_torchruns_and_a_lost_node_is_a_passing_fault(make_job, cluster, tmp_path):  # noqa: F811
    job = make_job(devices=2, batch_tokens=40)
    samples = samples_for(job)[:5]
    with open_verl(job, tmp_path) as verl:
        wanted = verl.step(samples, 1)
        verl.save(tmp_path / "torchrun")

    def on_nodes(count):
        trainer = job.trainer.model_copy(update={"nnodes": count, "devices": 1})
        spread = job.model_copy(update={"trainer": trainer})
        return open_verl_on_ray(spread, tmp_path, RunnerSettings())

    with pytest.raises(NotEnoughHardware, match=r"trainer\.nnodes .* 2 nodes"), on_nodes(3):
        pass
    with on_nodes(2) as verl:
        assert verl.step(samples, 1) == wanted
        verl.save(tmp_path / "ray")
        ranks = [cluster.processes(name, "etude.engines.verl.worker") for name in cluster.nodes]
        assert [sum("RANK" in p.environ() for p in found) for found in ranks] == [1, 1]
        ends = {c.laddr.ip for found in ranks for p in found for c in p.net_connections()}
        assert ends and all(end.removeprefix("::ffff:").startswith("127.") for end in ends)
        cluster.kill("worker")
        with pytest.raises(Killed, match="node"):
            verl.step(samples, 2)
    expected = gradients_in(tmp_path / "torchrun")
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-2
    torch.testing.assert_close(gradients_in(tmp_path / "ray"), expected, atol=0, rtol=0)


def test_a_version_trains_on_two_nodes_while_its_rounds_are_sampled(project, cluster, verl_python):
    verl = {"preset": "verl", "python": str(verl_python), "nnodes": 2}
    online = {"online_steps": 4, "max_staleness": 1, "lr": 0.01}
    project.set(trainer=verl, train=online, collect={"group_size": 16})
    project.prepare()
    for stage in ("collect", "adapt"):
        project.stage(stage, "v1")
    project.set(runners="ray")
    project.stage("plan")
    assert project.command(sys.executable, "stages/train.py", "v1").count("verl on 2 nodes") == 1
    steps = read_jsonl(project.files.rounds("v1") / "steps.jsonl")
    assert max(step["lag"] for step in steps) == 1
    assert max(step["sampler_gap"] for step in steps if not step["round"]) < 1e-5
    rewards = etude.load("v1", project=project.root).rollouts.groupby("round").reward.mean()
    assert rewards[3] > 2 * rewards[0]
