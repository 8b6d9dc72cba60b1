import numpy as np
import pytest
from scipy.stats import binomtest

from benchmarks import gate_rates, gate_slices
from etude.gate.bounds import lower_bound, p_value, values_needed


def passes(gains, risk):
    return gains.mean() > 0 and p_value(gains.reshape(len(gains), -1).tolist(), -1.0, 0.0) < risk


def singly(values):
    return [[float(value)] for value in values]


@pytest.mark.parametrize(("wins", "size"), [(0, 20), (1, 20), (20, 20), (130, 200), (1900, 2000)])
def test_on_zeros_and_ones_the_bound_is_clopper_and_pearsons(wins, size):
    expected = binomtest(wins, size).proportion_ci(0.99, "exact").low
    bound = lower_bound(singly([1] * wins + [0] * (size - wins)), 0.0, 0.005)
    assert bound == pytest.approx(expected, abs=1e-8)


def test_the_bound_is_a_quantile_of_randomly_weighted_means_of_uneven_clusters():
    rng = np.random.default_rng(0)
    clusters = [rng.uniform(-0.2, 1, rng.integers(1, 6)).tolist() for _ in range(30)]
    padded = [*clusters, [-1.0] * max(map(len, clusters))]
    weights = rng.dirichlet(np.ones(len(padded)), 200_000)
    means = (weights @ list(map(sum, padded))) / (weights @ list(map(len, padded)))
    bound = lower_bound(clusters, -1.0, 0.025)
    assert bound == pytest.approx(np.quantile(means, 0.025), abs=2e-3)
    assert p_value(clusters, -1.0, bound - 1e-6) < 0.025 < p_value(clusters, -1.0, bound + 1e-6)


def test_equal_values_leave_room_for_a_loss_that_was_not_seen():
    assert lower_bound(singly([0.1] * 20), -1.0, 0.025) == pytest.approx(1.1 * 0.025**0.05 - 1)
    assert lower_bound(singly([-1.0] * 20), -1.0, 0.025) == -1


@pytest.mark.parametrize("size", [20, 100, 400])
@pytest.mark.parametrize("world", gate_rates.NO_BETTER)
def test_the_bound_passes_what_is_no_better_at_most_as_often_as_its_risk(world, size):
    def rate(repeats):
        rng = np.random.default_rng(size)
        drawn = (gate_rates.NO_BETTER[world](rng, size) for _ in range(repeats))
        return np.mean([passes(candidate() - 1.0 * rival, 0.05) for rival, candidate in drawn])

    # 400 sets have a standard error of a point, so a rate near the limit is measured on more.
    assert rate(400) <= 0.04 or rate(3000) <= 0.05


def test_the_simulation_catches_a_rule_that_trusts_the_spread_it_sees():
    assert gate_rates.students_rate(gate_rates.cliff, 20, 0.025, 200) > 0.25


def test_a_year_of_nights_with_no_gain_keeps_the_promise():
    worlds, year = gate_rates.NO_BETTER.values(), gate_rates.YEAR
    found = [gate_rates.false_promotions(world, 50, year, seed=0) for world in worlds]
    assert sum(map(len, found)) <= len(worlds) * gate_rates.promised(year)


def test_a_real_gain_passes_on_the_hardest_night_of_a_year():
    world, risk = gate_rates.coins(0.425, 0.575), min(gate_rates.risks_of_a_year())
    assert gate_rates.promotion_rate(world, 400, risk, 300)[0] >= 0.85


def test_thirty_nights_climb():
    assert np.mean([gate_rates.climb(seed) for seed in range(6)]) >= 0.7


@pytest.mark.parametrize("gains", [[1] * 6 + [-1] * 3 + [0] * 11, [0.05] * 20, [0.2, -0.1] * 10])
def test_as_many_tasks_as_it_says_would_settle_it_and_a_third_as_many_would_not(gains):
    rng, needed = np.random.default_rng(0), values_needed(singly(gains), -1.0, 0.0, 0.025)

    def power(size):
        return np.mean([passes(rng.choice(gains, size) * 1.0, 0.025) for _ in range(300)])

    assert power(needed // 3) < 0.6 < 0.78 < power(needed)


@pytest.mark.parametrize(
    ("world", "repeats", "low", "high"),
    [
        ("a tenth falls from 0.9 to 0.1, the rest gain 0.4", 40, 0, 0.005),
        ("every slice gains 0.15", 40, 0.8, 1),
        ("no better, by rare rewards far out of range", 30, 0, 0.025),
        ("no better, by a few large families", 5, 0, 0.025),
        ("a gain of 0.4 with a few large families", 20, 0.8, 1),
    ],
)
def test_the_whole_gate_errs_no_more_than_it_says(world, repeats, low, high):
    assert low <= gate_slices.promotion_rate(world, 2, repeats) <= high


def test_slow_forgetting_is_stopped_only_by_the_best_past():
    splits = gate_slices.splits_of(gate_slices.tenths, None, 0)

    def last_reward(fall, remembers):
        return np.mean([gate_slices.forgetting(splits, n, fall, remembers) for n in range(4)], 0)

    assert last_reward(0.08, False)[0] < 0.45 < 0.55 < last_reward(0.08, True)[0]
    assert not last_reward(0, True)[1]
