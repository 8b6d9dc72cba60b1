import numpy as np
import pytest
import torch

from etude.algorithms.advantages import advantages
from etude.algorithms.losses import LossInputs
from etude.algorithms.registry import algorithm_of
from etude.config.components import AlgorithmSettings
from etude.schema.records import Sample
from etude.training.learner import minibatches
from tests.support.records import adapted, make_call, make_rollout


def test_groups_are_formed_by_id_and_a_missing_reward_is_no_vote():
    rewards = [("a", 1.0), ("b", 5.0), ("a", 0.0), ("a", None), ("b", 7.0), ("a", 0.0), ("c", 9.0)]
    rollouts = [make_rollout(str(at), reward, group) for at, (group, reward) in enumerate(rewards)]
    third, half = 3**-0.5, 2**-0.5
    expected = {"0": 2 * third, "2": -third, "5": -third, "1": -half, "4": half, "6": 0}
    assert advantages(rollouts) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "rewards", [(0.3, 0.1 + 0.2), (0.7, float(np.float32(0.7))), (1e9, 1e9 + 1e-3)]
)
def test_rewards_equal_up_to_rounding_tie(rewards):
    rollouts = [make_rollout(str(at), reward) for at, reward in enumerate(rewards)]
    assert advantages(rollouts) == {"0": 0, "1": 0}


def test_clipping_is_wider_above_than_below():
    ratios = torch.tensor([1.25, 1.35, 0.5, 0.85, 0.75, 2.0])
    signs = torch.tensor([1.0, 1, 1, -1, -1, -1])
    inputs = LossInputs(ratios.log(), torch.zeros(6), signs, entropy=torch.zeros(6))
    outputs = algorithm_of(AlgorithmSettings.of()).loss(inputs)
    assert outputs.loss.tolist() == pytest.approx([-1.25, -1.3, -0.5, 0.85, 0.8, 2.0])
    assert outputs.metrics["clip_fraction"].tolist() == [0, 1, 0, 0, 1, 0]


def test_approx_kl_averages_to_the_kl_from_the_sampling_policy():
    sampler, trainer = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.1, 0.3, 0.6])
    inputs = LossInputs(trainer.log(), sampler.log(), torch.ones(3), entropy=torch.zeros(3))
    estimates = algorithm_of(AlgorithmSettings.of()).loss(inputs).metrics["approx_kl"]
    exact = torch.distributions.kl_divergence(
        *map(torch.distributions.Categorical, (sampler, trainer))
    )
    assert float(sampler @ estimates) == pytest.approx(float(exact))


@pytest.mark.parametrize(("count", "steps"), [(3, 3), (8, 7)])
def test_every_group_with_signal_is_trained_whole_once_an_epoch(count, steps):
    samples = [
        Sample(f"{group}{member}", "r", str(group), advantages=[float(group * member)])
        for member in range(2)
        for group in range(8)
    ]
    batches = minibatches(samples, count, epochs=2, seed=0)
    assert len(batches) == 2 * steps
    for epoch in (batches[:steps], batches[steps:]):
        trained = sorted(sample.sample_id for batch in epoch for sample in batch)
        assert trained == sorted(s.sample_id for s in samples if s.group_id != "0")
    assert all(len(batch) == 2 * len({s.group_id for s in batch}) for batch in batches)


def tied_groups(rewards, forced, **algorithm):
    """Each group's advantage, where two rollouts tie on each reward."""
    rollouts = [make_rollout(f"{g}{n}", r, str(g)) for g, r in enumerate(rewards) for n in "ab"]
    reply = [2] * max(len(forced), 1)
    calls = {
        r.rollout_id: [make_call(r.rollout_id, 0, [1], reply, forced=forced)] for r in rollouts
    }
    return [sample.advantages[1] for sample in adapted(rollouts, calls, **algorithm)[0][::2]]


def test_a_tied_group_of_choices_is_compared_with_the_round():
    found = tied_groups([0, 0, 0, 1], [False, True], advantage="grpo_no_std")
    assert found == pytest.approx([-0.125, -0.125, -0.125, 0.375])


def test_other_ties_teach_nothing():
    assert tied_groups([0, 1], forced=[]) == tied_groups([0, 1], [False] * 9) == []
    assert tied_groups([1, 1], [False]) == tied_groups([0, 1], [False], tied_choices=0) == []
