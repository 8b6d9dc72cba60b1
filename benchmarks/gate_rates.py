"""How often the gate promotes, in seeded simulations: `python benchmarks/gate_rates.py`.

A world draws a test set, and returns the rival's rewards on it and a function that draws one more
candidate's. The rival is scored once for all tries, as the champion is.
"""

import numpy as np
from scipy.stats import ttest_1samp

from etude.gate.bounds import p_value
from etude.gate.rule import alpha_at

SIZES = (20, 50, 200, 500)
TRIES = 30
REPEATS = 2000
FAMILY = 5


def coins(before, after):
    """The two sides are independent, so pairing gains nothing."""
    return lambda rng, n: (rng.random(n) < before, lambda: rng.random(n) < after)


def easy_and_hard(gain):
    def world(rng, n):
        chance = 0.85 * rng.beta(0.5, 0.5, n)
        return rng.random(n) < chance, lambda: rng.random(n) < chance + gain

    return world


def betas(before, after, strength):
    def draw(rng, n, mean):
        return rng.beta(strength * mean, strength * (1 - mean), n)

    return lambda rng, n: (draw(rng, n, before), lambda: draw(rng, n, after))


def cliff(rng, n):
    """A little better nearly always, and now and then a total loss."""
    return np.full(n, 0.95), lambda: rng.random(n) < 0.95


def lottery(rng, n):
    """The rival's rare jackpots are worth the candidate's steady trickle."""
    return rng.random(n) < 0.05, lambda: np.full(n, 0.05)


def families(rng, n):
    """Each row is a family of tasks that are all won or all lost."""

    def draw():
        return np.repeat(rng.random((n // FAMILY, 1)) < 0.5, FAMILY, axis=1)

    return draw(), draw


NO_BETTER = {
    "binary, 0.5": coins(0.5, 0.5),
    "binary, 0.9": coins(0.9, 0.9),
    "binary, easy and hard tasks": easy_and_hard(0),
    "continuous": betas(0.5, 0.5, 4),
    "skewed alike": betas(0.1, 0.1, 2),
    "skewed, rare total losses": cliff,
    "skewed, the rival's rare jackpots": lottery,
    "binary, in families of 5": families,
}
BETTER = {
    "binary, 0.425 to 0.575": coins(0.425, 0.575),
    "binary, easy and hard tasks": easy_and_hard(0.15),
    "continuous, 0.5 to 0.65": betas(0.5, 0.65, 4),
    "skewed, 0.1 to 0.25": betas(0.1, 0.25, 2),
}


def passes(gains, try_number):
    clusters = gains.reshape(len(gains), -1).tolist()
    return gains.mean() > 0 and p_value(clusters, -1.0, 0.0) < alpha_at(try_number)


def passes_students_t(gains, try_number):
    means = gains.reshape(len(gains), -1).mean(axis=1)
    if np.ptp(means) == 0:
        return means[0] > 0
    return ttest_1samp(means, 0, alternative="greater").pvalue < alpha_at(try_number)


def promotion_rate(world, size, tries, repeats, rule=passes):
    """The share of test sets on which any of `tries`, each with a new candidate, passes."""
    promoted = 0
    for repeat in range(repeats):
        rng = np.random.default_rng([size, repeat])
        rival, candidate = world(rng, size)
        promoted += any(rule(candidate() - rival.astype(float), number) for number in tries)
    return promoted / repeats


def main():
    print(f"No better: promoted at try 1 / within {TRIES} tries, for {SIZES} tasks")
    for name, world in NO_BETTER.items():
        rates = [
            [promotion_rate(world, size, tries, REPEATS) for tries in ([1], range(1, TRIES + 1))]
            for size in SIZES
        ]
        print(name, *(f"{first:.1%} / {total:.1%}" for first, total in rates), sep=" | ")
    rate = promotion_rate(cliff, SIZES[0], [1], REPEATS, passes_students_t)
    print(f"Student's t, rare total losses, {SIZES[0]} tasks, try 1: {rate:.1%}")
    for size in (200, 500):
        print(f"Better by 0.15 on {size} tasks: promoted at tries 1, 10 and 30")
        for name, world in BETTER.items():
            rates = [promotion_rate(world, size, [number], 5 * REPEATS) for number in (1, 10, 30)]
            print(name, *(f"{rate:.1%}" for rate in rates), sep=" | ")
    print("Better by 0.15: wins on 100 validation tasks, and so gets its try")
    for name, world in BETTER.items():
        rate = promotion_rate(world, 100, [1], 5 * REPEATS, lambda gains, _: gains.mean() > 0)
        print(name, f"{rate:.1%}", sep=" | ")


if __name__ == "__main__":
    main()
