"""Etude's advantages and losses against verl's own."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

from etude.algorithms.advantages import advantages, estimator
from etude.algorithms.losses import LossInputs, gather_inputs
from etude.algorithms.ppo import with_advantages
from etude.algorithms.registry import algorithm_of
from etude.config.components import AlgorithmSettings
from etude.schema.records import Sample
from etude.training.learner import reweigh
from tests.support.records import adapted, make_call, make_rollout

SIZE = 200


@pytest.fixture(scope="module")
def compared(verl_python, tmp_path_factory):
    torch.manual_seed(0)
    given = {name: -2 + 0.4 * torch.randn(SIZE) for name in ("new", "old", "sampled", "base")}
    given |= {"advantages": torch.randn(SIZE), "entropy": torch.rand(SIZE)}
    given |= {"rewards": torch.cat([torch.rand(12), torch.ones(3)]), "groups": [*"abcabcaabbccddd"]}
    # Two replies in each row, around a tool's output, and then padding.
    mask = torch.tensor([[1, 1, 0, 0, 1, 1, 1], [1, 0, 1, 1, 0, 0, 0], [1, 1, 1, 0, 1, 0, 0]])
    rewards = torch.zeros(3, 7)
    rewards[[0, 0, 1, 2, 2], [1, 6, 3, 2, 4]] = torch.rand(5)
    given["rows"] = {"mask": mask.float(), "rewards": rewards}
    given["rows"] |= {name: 0.3 * torch.randn(3, 7) for name in ("values", "new_values")}
    torch.save(given, file := tmp_path_factory.mktemp("oracle") / "tensors.pt")
    subprocess.run([verl_python, "-P", Path(__file__).with_name("oracle.py"), file], check=True)
    return given, torch.load(file)


@pytest.mark.parametrize("name", ["grpo", "grpo_no_std", "rloo"])
def test_advantages_are_verls(compared, name):
    given, theirs = compared
    rows = zip(given["rewards"].tolist(), given["groups"], strict=True)
    ours = advantages([make_rollout(str(n), *row) for n, row in enumerate(rows)], estimator(name))
    assert [ours[str(n)] for n in range(15)] == pytest.approx(theirs[name].tolist(), abs=1e-5)


def samples_of(rows, **algorithm):
    rollouts, calls = [], {}
    for number, (mask, rewards) in enumerate(zip(rows["mask"], rows["rewards"], strict=True)):
        rollouts.append(make_rollout(name := str(number), rewards.sum().item()))
        runs = re.finditer("1+", "".join(str(int(bit)) for bit in mask))
        calls[name] = [
            make_call(
                name,
                at,
                [1] * (1 + run.start()),
                [1] * len(run[0]),
                step_reward=rewards[run.end() - 1].item(),
            )
            for at, run in enumerate(runs)
        ]
    return adapted(rollouts, calls, **algorithm)[0]


def flat(samples, column):
    return torch.tensor([value for s in samples for value in s.at_sampled(getattr(s, column))])


def test_gae_and_the_value_loss_are_verls(compared):
    (rows, theirs), settings = (compared[0]["rows"], compared[1]), {"gamma": 0.9, "gae_lambda": 0.8}
    mask, settings = rows["mask"].bool(), AlgorithmSettings.of(name="ppo", **settings)
    values = {f"{n}.0": rows["values"][n][mask[n]].tolist() for n in range(3)}
    samples = with_advantages(samples_of(rows, name="ppo"), values, settings)
    ours = flat(samples, "advantages"), flat(samples, "returns")
    torch.testing.assert_close(ours, [column[mask] for column in theirs["gae"]], atol=1e-5, rtol=0)
    new, zeros = rows["new_values"].clone().requires_grad_(), torch.zeros(int(mask.sum()))
    outputs = algorithm_of(settings).loss(gather_inputs(samples, zeros, zeros, values=new[mask]))
    (loss := outputs.metrics["value_loss"].mean()).backward()
    torch.testing.assert_close((loss.detach(), new.grad), theirs["value_loss"], atol=1e-6, rtol=0)


def test_weighting_by_rollout_is_verls_mean_of_means(compared):
    rows = compared[0]["rows"]
    weights = flat(samples_of(rows, name="ppo", weighting="rollout"), "loss_weight")
    mean = weights @ rows["values"][rows["mask"].bool()] / weights.sum()
    torch.testing.assert_close(mean, compared[1]["rollout_mean"])


@pytest.mark.parametrize("kind", ["plain", "reweighed"])
def test_the_loss_and_its_gradient_are_verls(compared, kind):
    given, theirs = compared
    columns = {"logprobs": given["sampled"].tolist(), "advantages": given["advantages"].tolist()}
    sample = Sample("s", "r", "g", loss_mask=[True] * SIZE, **columns)
    if kind == "reweighed":
        sample = reweigh(sample, {"s": given["old"].tolist()}, cap=2)
    new = given["new"].clone().requires_grad_()
    old, gains = torch.tensor(sample.logprobs), torch.tensor(sample.advantages)
    inputs = LossInputs(new, old, gains, given["entropy"], given["base"])
    loss = algorithm_of(AlgorithmSettings.of(kl=0.1, entropy=0.05)).loss(inputs).loss.mean()
    loss.backward()
    torch.testing.assert_close((loss.detach(), new.grad), theirs[kind], atol=1e-6, rtol=0)
