"""How often the gate promotes, over seeded nights: `python benchmarks/gate_rates.py [PART ...]`.

Validation, the tries' error rates, the early stops and the bound are the product's own, on default
settings. Only the rewards are made up. A world draws tasks, and returns the rival's rewards on them
and a function that draws one more candidate's. The rival answers alike every night.
"""

import sys
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import fmean, stdev

import numpy as np
from scipy.stats import ttest_1samp

from etude.config.gate import GateSettings
from etude.evaluation.scores import Evaluation
from etude.gate.risk import DAY, risk_of_last, risks
from etude.gate.rule import Examiner, Gate, HeldOutEvidence, ValidationEvidence
from etude.history.tries import Try
from etude.schema.design import HoldoutDesign
from etude.schema.records import Rollout, Status

SETTINGS = GateSettings()
YEAR = 365
VAL_TASKS = 100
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


def evaluation(name, rewards, task_ids):
    """The rollouts of these tasks, from rewards by id."""
    rollouts = [
        Rollout(n, n, "", name, "test", 0, 0, {}, Status.SUCCEEDED, rewards[n]) for n in task_ids
    ]
    return Evaluation(name, rollouts, {})


def wins_validation(gate, rival, candidate):
    rewards = {"champion": float(np.mean(rival)), "v1": float(np.mean(candidate))}
    ids = {name: name for name in rewards}
    found = ValidationEvidence(rewards, ids, {"v1": None}, ["champion"], "champion", "id", None)
    return gate.select(found).outcome is None


def run_test(gate, rival, candidate, risk, earned=(), **others):
    """The gate's comparison, from both sides' rewards by task id."""

    def score(look):
        sides = (("champion", rival), ("v1", candidate))
        before, after = (evaluation(name, rewards, look.task_ids) for name, rewards in sides)
        return HeldOutEvidence([before], after, earned)

    [trial] = gate.test(Examiner([*rival], score, **others), risk)
    return trial


def compare(rival, candidate, risk):
    """Likewise from arrays, whose rows are families."""
    ids, size = [*map(str, range(rival.size))], rival.size // len(rival)
    kin = {name: f"family {at // size}" for at, name in enumerate(ids) if size > 1}
    gate = Gate(SETTINGS, HoldoutDesign(families=kin, largest_family=size))
    sides = (dict(zip(ids, (1.0 * s).ravel().tolist(), strict=True)) for s in (rival, candidate))
    return run_test(gate, *sides, risk)


@dataclass
class Nights:
    """A project's tries, all on the same test tasks."""

    tries: list[Try] = field(default_factory=list)

    def passes(self, night, rival, candidate):
        made = Try(night * DAY, len(self.tries) + 1)
        has_passed = compare(rival, candidate, risk_of_last([*self.tries, made], SETTINGS)).passed
        self.tries.append(replace(made, passed_at=made.at) if has_passed else made)
        return has_passed


@cache
def risks_of_a_year():
    """Each night's error rate at its lowest: every night before has had a try, and none passed."""
    return [*risks([Try(night * DAY, night + 1) for night in range(YEAR)], SETTINGS)]


def promised(nights):
    return SETTINGS.risk * (1 + (nights - 1) / SETTINGS.period_days)


def false_promotions(world, size, nights, seed):
    """The nights on which a project promotes, though no candidate is better."""
    rng, project, gate = np.random.default_rng([size, seed]), Nights(), Gate(SETTINGS)
    (val_rival, on_val), (rival, on_test) = world(rng, VAL_TASKS), world(rng, size)
    tried = (night for night in range(nights) if wins_validation(gate, val_rival, on_val()))
    return [night for night in tried if project.passes(night, rival, on_test())]


def promotion_rate(world, size, risk, repeats):
    """The share of candidates that win validation and pass, and of the test that was run."""
    passed, unseen = 0, []
    for repeat in range(repeats):
        rng = np.random.default_rng([size, repeat])
        (val_rival, on_val), (rival, on_test) = world(rng, VAL_TASKS), world(rng, size)
        if wins_validation(Gate(SETTINGS), val_rival, on_val()):
            trial = compare(rival, on_test(), risk)
            passed += trial.passed
            unseen.append(trial.unseen)
    return passed / repeats, 1 - fmean(unseen) / size


def students_rate(world, size, risk, repeats):
    """How often Student's t would pass a candidate."""
    passed = 0
    for repeat in range(repeats):
        rival, candidate = world(np.random.default_rng([size, repeat]), size)
        gains = candidate() - rival
        is_even = np.ptp(gains) == 0
        passed += (
            gains[0] > 0 if is_even else ttest_1samp(gains, 0, alternative="greater")[1] < risk
        )
    return passed / repeats


def climb(seed, size=1000, is_flat=False):
    """The champion's true reward after 30 nights from 0.35, each with a candidate near it.

    `is_flat` gives every try one night's even share, with no savings and nothing given back.
    """
    rng, project, skill = np.random.default_rng(seed), Nights(), 0.35
    sizes = (VAL_TASKS, size)
    held = [rng.random(n) < skill for n in sizes]  # so a champion keeps the luck that promoted it
    for night in range(30):
        offered = min(skill + rng.normal(0.02, 0.05), 1)
        val, test = zip(held, new := [rng.random(n) < offered for n in sizes], strict=True)
        if not wins_validation(Gate(SETTINGS), *val):
            continue
        if (
            compare(*test, SETTINGS.nightly_risk).passed
            if is_flat
            else project.passes(night, *test)
        ):
            skill, held = offered, new
    return skill


def no_better(years=4):
    print(f"No better, on 400 tasks: promotions in {years} projects of {YEAR} nights")
    print(f"promised at most | {years * promised(YEAR):.1f}")
    for name, world in NO_BETTER.items():
        found = [false_promotions(world, 400, YEAR, seed) for seed in range(years)]
        print(name, sum(map(len, found)), sep=" | ", flush=True)
    rate = students_rate(cliff, 20, risks_of_a_year()[0], 2000)
    print(f"Student's t, rare total losses, 20 tasks, a first try: {rate:.1%}")


def better(repeats=1000):
    first, least = risks_of_a_year()[0], min(risks_of_a_year())
    print(f"Better by 0.15: a first try ({first:.5f}) / a year's hardest night ({least:.5f})")
    for at, (name, world) in enumerate(BETTER.items()):
        count = repeats // 5 if at else repeats
        for size in (200, 400):
            rates = [promotion_rate(world, size, risk, count)[0] for risk in (first, least)]
            print(name, size, count, " / ".join(f"{r:.1%}" for r in rates), sep=" | ", flush=True)


def stops(repeats=100):
    print("On 1,000 tasks on a year's hardest night: promoted, and the share of the test run")
    for gain in (0, 0.1, 0.3):
        rate, run = promotion_rate(coins(0.4, 0.4 + gain), 1000, min(risks_of_a_year()), repeats)
        print(gain, f"{rate:.0%}", f"{run:.0%}", sep=" | ", flush=True)


def climbs(repeats=100):
    print(f"The champion after 30 nights on 1,000 tasks, over {repeats} projects")
    for name, is_flat in (("the gate", False), ("a flat share", True)):
        ends = [climb(seed, is_flat=is_flat) for seed in range(repeats)]
        print(name, f"{fmean(ends):.3f}", f"± {stdev(ends) / repeats**0.5:.3f}", sep=" | ")


PARTS = {part.__name__: part for part in (no_better, better, stops, climbs)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
