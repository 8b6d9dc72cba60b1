from functools import partial

import numpy as np
import pytest
from scipy.stats import binomtest

from benchmarks import gate_rates, gate_slices
from etude.gate.bounds import lower_bound, p_value, values_needed
from etude.gate.rule import alpha_at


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


def test_all_tries_together_have_five_percent():
    assert 0.0499 < sum(map(alpha_at, range(1, 10_000))) < 0.05


@pytest.mark.parametrize("size", [20, 100, 500])
@pytest.mark.parametrize("world", gate_rates.NO_BETTER)
def test_a_candidate_that_is_no_better_is_rarely_promoted_even_in_30_tries(world, size):
    rate = partial(gate_rates.promotion_rate, gate_rates.NO_BETTER[world], size, range(1, 31))
    # 400 sets have a standard error of a point, so a rate near the limit is measured on more.
    assert rate(400) <= 0.04 or rate(2000) <= 0.05


def test_the_simulation_catches_a_rule_that_trusts_the_spread_it_sees():
    assert (
        gate_rates.promotion_rate(gate_rates.cliff, 20, [1], 200, gate_rates.passes_students_t)
        > 0.25
    )


@pytest.mark.parametrize("world", gate_rates.BETTER)
def test_a_real_gain_passes_a_first_try(world):
    assert gate_rates.promotion_rate(gate_rates.BETTER[world], 200, [1], 3000) >= 0.8


@pytest.mark.parametrize("gains", [[1] * 6 + [-1] * 3 + [0] * 11, [0.05] * 20, [0.2, -0.1] * 10])
def test_as_many_tasks_as_it_says_would_settle_it_and_a_third_as_many_would_not(gains):
    rng, needed = np.random.default_rng(0), values_needed(singly(gains), -1.0, 0.0, alpha_at(1))

    def power(size):
        return np.mean([gate_rates.passes(rng.choice(gains, size) * 1.0, 1) for _ in range(300)])

    assert power(needed // 3) < 0.6 < 0.78 < power(needed)


@pytest.mark.parametrize(
    ("world", "repeats", "low", "high"),
    [
        ("a tenth falls from 0.9 to 0.1, the rest gain 0.4", 100, 0, 0.005),
        ("every slice gains 0.15", 400, 0.8, 1),
        ("no better, by rare rewards far out of range", 50, 0, 0.025),
        ("no better, by a few large families", 5, 0, 0.025),
        ("a gain of 0.4 with a few large families", 20, 0.8, 1),
    ],
)
def test_the_whole_gate_errs_no_more_than_it_says(world, repeats, low, high):
    assert low <= gate_slices.promotion_rate(world, 5, repeats) <= high
