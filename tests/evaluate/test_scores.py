import random

import pytest
from scipy.stats import ttest_rel

from etude.evaluate.scores import compare, summarize
from tests.support.records import make_rollout


def rollouts_of(rewards):
    """From each task's list of rewards."""
    return [make_rollout("r", r, str(task)) for task, row in enumerate(rewards) for r in row]


def test_the_interval_is_scipys_paired_one_over_task_means():
    rng = random.Random(0)
    before = [[rng.random() for _ in range(3)] for _ in range(25)]
    after = [[reward + rng.gauss(0.1, 0.1) for reward in row] for row in before]
    *means, gain = compare(rollouts_of(before), rollouts_of(after)[::-1], 0.0)
    columns = [[sum(row) / 3 for row in rewards] for rewards in (before, after)]
    expected = ttest_rel(columns[1], columns[0]).confidence_interval(0.95)
    assert (gain.low, gain.high) == pytest.approx(tuple(expected))
    assert means == pytest.approx([sum(column) / 25 for column in columns])


def test_a_failed_evaluation_stays_in_the_denominator_as_the_worst_reward():
    metrics = summarize(rollouts_of([[1.0], [-2.0], [None], [1.0]]), failure_reward=0.0)
    assert (metrics["reward"], metrics["tasks"], metrics["unscored"]) == (-0.5, 4, 1)


def test_a_failure_on_either_side_counts_against_the_candidate():
    whole, holed = rollouts_of([[1.0], [1.0]]), rollouts_of([[1.0], [None]])
    assert compare(whole, holed, 0.0)[2].mean == -0.5
    assert compare(holed, whole, 0.0)[2].mean == 0
    assert compare(holed, holed, 0.0)[2].mean == 0


def test_other_tasks_cannot_be_paired():
    with pytest.raises(ValueError, match="same tasks"):
        compare(rollouts_of([[1.0]] * 2), rollouts_of([[1.0]] * 3), 0.0)
