"""Slices, stray rewards, large families and forgetting: `python -m benchmarks.gate_slices`.

Each world is a task file, and draws both sides' rewards for a task. The splits are the product's
own, as is the gate, with default settings.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.gate_rates import SETTINGS, evaluation, risks_of_a_year, run_test, wins_validation
from etude.config.settings import DataSettings, TaskSettings
from etude.data.splits import make_splits
from etude.gate.forgetting import PastVersion
from etude.gate.rule import Gate

SPLITS = 10
REPEATS = 40  # on each split
TRAINING_ROLLOUTS = 512
NIGHTS = 8
PROJECTS = 30


def tenths():
    return [{"n": n, "kind": f"kind {n % 10}"} for n in range(2000)]


def few_large_families():
    """Three customers have 100 tasks each, and the other 1,700 have one."""
    return [{"n": n, "customer": n // 100 if n < 300 else n} for n in range(2000)]


def chances(before, after):
    """The two sides are independent, so pairing gains nothing."""
    return lambda rng, task: (float(rng.random() < before), float(rng.random() < after))


def one_slice_falls(to):
    fall, rest = chances(0.9, to), chances(0.5, 0.9)
    return lambda rng, task: (fall if task["kind"] == "kind 0" else rest)(rng, task)


def stray_losses(rng, task):
    """What the candidate gains, it loses again in one rollout of a hundred."""
    return 0.4, (-19.4 if rng.random() < 0.01 else 0.6)


def large_families_lose(rng, task):
    return (1.0, 0.0) if task["n"] < 300 else (0.4, 0.4 + 3 / 17)


WORLDS = {
    "a tenth falls from 0.9 to 0.1, the rest gain 0.4": (tenths, None, one_slice_falls(0.1)),
    "a tenth falls from 0.9 to 0.6, the rest gain 0.4": (tenths, None, one_slice_falls(0.6)),
    "every slice gains 0.15": (tenths, None, chances(0.425, 0.575)),
    "no better, by rare rewards far out of range": (tenths, None, stray_losses),
    "no better, by a few large families": (few_large_families, "customer", large_families_lose),
    "a gain of 0.4 with a few large families": (few_large_families, "customer", chances(0.4, 0.8)),
}


def splits_of(rows, split_by, seed, size=None):
    with TemporaryDirectory() as folder:
        Path(folder, "tasks.json").write_text(json.dumps(rows()))
        data = DataSettings(path="tasks.json", seed=seed, split_by=split_by)
        return make_splits(TaskSettings(agent="none:none"), data, 100, size, Path(folder))


def is_promoted(rng, splits, draw):
    """At a first try, after validation, with the rewards that training would have seen."""

    def rewards(tasks):
        return np.array([draw(rng, task.fields) for task in tasks]).T

    val, test = rewards(splits.tasks["val"]), rewards(tasks := splits.tasks["test"])
    trained = rewards(splits.tasks["train"][:TRAINING_ROLLOUTS])
    earned = [min(val.min(), trained.min()), max(val.max(), trained.max())]
    gate, ids = Gate(SETTINGS, splits.design), [task.task_id for task in tasks]
    sides = (dict(zip(ids, side.tolist(), strict=True)) for side in test)
    risk = risks_of_a_year()[0]
    return wins_validation(gate, *val) and run_test(gate, *sides, risk, earned).passed


def promotion_rate(world, split_count=SPLITS, repeats=REPEATS):
    rows, split_by, draw = WORLDS[world]
    promoted = 0
    for seed in range(split_count):
        splits, rng = splits_of(rows, split_by, seed), np.random.default_rng(seed)
        promoted += sum(is_promoted(rng, splits, draw) for _ in range(repeats))
    return promoted / (split_count * repeats)


def forgetting(splits, seed, fall, remembers=True):
    """Nights on which one slice loses `fall` from 0.9, and the others gain 0.1 from 0.1.

    A version keeps its parent's results but for that change, and for one task in 20 that it draws
    anew. Gives the slice's true reward under the last champion, and whether a slice ever vetoed.
    """
    rng, tasks = np.random.default_rng(seed), splits.tasks["test"]
    gate, ids = Gate(SETTINGS, splits.design), [task.task_id for task in tasks]
    is_forgotten = np.array([task.fields["kind"] == "kind 0" for task in tasks])
    hardness, shipped, was_vetoed = rng.random(len(ids)), {}, False

    def rewards(night):
        skill = np.where(is_forgotten, 0.9 - fall * night, 0.1 + 0.1 * night)
        return dict(zip(ids, (1.0 * (hardness < skill)).tolist(), strict=True))

    def record(name):
        return PastVersion.of(
            name, evaluation(name, shipped[name], ids).rollouts, gate.design.slices
        )

    def rerun(name, task_ids):
        return evaluation(name, shipped[name], task_ids)

    shipped["0"] = rewards(0)
    for night in range(1, NIGHTS + 1):
        hardness = np.where(rng.random(len(ids)) < 0.05, rng.random(len(ids)), hardness)
        *earlier, champion = shipped
        memory = {"past": [*map(record, earlier)], "rerun": rerun} if remembers else {}
        trial = run_test(gate, shipped[champion], rewards(night), SETTINGS.nightly_risk, **memory)
        was_vetoed |= bool(trial.fallen)
        if trial.passed:
            shipped[str(night)] = rewards(night)
    return 0.9 - fall * int([*shipped][-1]), was_vetoed


def main():
    for name in WORLDS:
        print(f"{name} | {promotion_rate(name):.2%}", flush=True)
    print(f"{NIGHTS} nights, {PROJECTS} projects: the slice's last reward, and any veto")
    splits = splits_of(tenths, None, 0)
    for fall, remembers in ((0.08, False), (0.08, True), (0, True)):
        found = [forgetting(splits, seed, fall, remembers) for seed in range(PROJECTS)]
        reward, vetoed = np.mean(found, axis=0)
        against = "and its best past" if remembers else "alone"
        print(f"loses {fall} a night, against the champion {against} | {reward:.2f} | {vetoed:.0%}")


if __name__ == "__main__":
    main()
