"""Etude's advantages and losses against verl's own."""

import subprocess
from pathlib import Path

import pytest
import torch

from etude.algorithms.grpo import advantages
from etude.algorithms.importance import reweigh
from etude.algorithms.losses import LossInputs, policy_gradient
from etude.config.algorithm import AlgorithmSettings
from etude.schema.records import Sample
from tests.support.records import make_rollout

SIZE = 200


@pytest.fixture(scope="module")
def compared(verl_python, tmp_path_factory):
    torch.manual_seed(0)
    given = {name: -2 + 0.4 * torch.randn(SIZE) for name in ("new", "old", "sampled", "base")}
    given |= {"advantages": torch.randn(SIZE), "entropy": torch.rand(SIZE)}
    given |= {"rewards": torch.cat([torch.rand(12), torch.ones(3)]), "groups": [*"abcabcaabbccddd"]}
    torch.save(given, file := tmp_path_factory.mktemp("oracle") / "tensors.pt")
    subprocess.run([verl_python, "-P", Path(__file__).with_name("oracle.py"), file], check=True)
    return given, torch.load(file)


def test_advantages_are_verls(compared):
    given, theirs = compared
    rows = zip(given["rewards"].tolist(), given["groups"], strict=True)
    ours = advantages(make_rollout(str(n), *row) for n, row in enumerate(rows))
    assert [ours[str(n)] for n in range(15)] == pytest.approx(
        theirs["advantages"].tolist(), abs=1e-5
    )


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
    loss = policy_gradient(inputs, AlgorithmSettings(kl=0.1, entropy=0.05)).loss.mean()
    loss.backward()
    torch.testing.assert_close((loss.detach(), new.grad), theirs[kind], atol=1e-6, rtol=0)
