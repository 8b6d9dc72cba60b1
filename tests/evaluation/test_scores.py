import itertools
import random
from statistics import fmean

import pytest
from scipy.stats import ttest_rel

from etude.evaluation.scores import (
    clustered,
    estimate_mean,
    pair,
    pass_rates,
    reported_metrics,
    summarize,
)
from etude.schema.records import Status
from tests.support.records import SCORING, make_rollout


def rollouts_of(rewards):
    """From each task's list of rewards."""
    return [
        make_rollout("r", reward, str(number), task={"book": number // 5})
        for number, row in enumerate(rewards)
        for reward in row
    ]


def gain(baseline, candidate):
    return fmean(pair(baseline, candidate, 0.0).gains.values())


@pytest.mark.parametrize(("split_by", "related"), [(None, 1), ("book", 5)])
def test_the_interval_is_scipys_paired_one_over_the_means_of_clusters(split_by, related):
    rng = random.Random(0)
    before = [[rng.random() for _ in range(3)] for _ in range(25)]
    after = [[reward + rng.gauss(0.1, 0.1) for reward in row] for row in before]
    paired = pair(rollouts_of(before), rollouts_of(after)[::-1], 0.0)
    columns = [
        [sum(map(sum, rows[at : at + related])) / 3 / related for at in range(0, 25, related)]
        for rows in (before, after)
    ]
    expected = ttest_rel(columns[1], columns[0]).confidence_interval(0.95)
    estimate = estimate_mean(clustered(paired.gains, rollouts_of(after), split_by))
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected))
    means = [sum(column) / len(column) for column in columns]
    assert [fmean(paired.before.values()), fmean(paired.after.values())] == pytest.approx(means)


def test_pass_at_k_is_the_share_of_all_draws_of_k_that_hold_a_pass():
    rows = [[1.0, 0.5, None, 0.0, 0.9, 0.0], [0.0] * 6, [1.0] * 5 + [0.0]]
    expected = {}
    for k in (1, 2, 4, 6):
        draws = [draw for row in rows for draw in itertools.combinations(row, k)]
        expected[f"pass_at_{k}"] = sum(bool({1.0, 0.9} & {*draw}) for draw in draws) / len(draws)
    assert pass_rates(rollouts_of(rows), 0.9) == pytest.approx(expected)


def test_a_failed_evaluation_stays_in_the_denominator_as_the_worst_reward():
    metrics = summarize(rollouts_of([[1.0], [-2.0], [None], [1.0]]), SCORING)
    assert (metrics["reward"], metrics["tasks"], metrics["unscored"]) == (-0.5, 4, 1)


def test_one_task_has_no_interval():
    assert "reward_low" not in summarize(rollouts_of([[1.0, 0.0]]), SCORING)


def test_a_failure_on_either_side_counts_against_the_candidate():
    whole, holed = rollouts_of([[1.0], [1.0]]), rollouts_of([[1.0], [None]])
    assert (gain(whole, holed), gain(holed, whole), gain(holed, holed)) == (-0.5, 0, 0)


def test_other_tasks_cannot_be_paired():
    with pytest.raises(ValueError, match="same tasks"):
        gain(rollouts_of([[1.0]] * 2), rollouts_of([[1.0]] * 3))


def test_a_rollout_that_failed_was_no_success():
    won = {"success": 1, "steps": 4}
    rollouts = [
        make_rollout("a", 1, task={"kind": "heat"}, metrics=won | {"success_heat": 1}),
        make_rollout("b", 1, task={"kind": "cool"}, metrics=won | {"success_cool": 1}),
        make_rollout("c", task={"kind": "heat"}, status=Status.TIMED_OUT),
    ]
    expected = {"success": 2 / 3, "success_heat": 0.5, "success_cool": 1, "steps": 4}
    assert reported_metrics(rollouts) == pytest.approx(expected)
