"""Slices, stray rewards and large families: `python benchmarks/gate_slices.py`.

Each world is a task file, and draws both sides' rewards for a task. The splits are the product's
own, as is the gate, at a first try and with default settings.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from etude.config.gate import GateSettings
from etude.config.settings import DataSettings, TaskSettings
from etude.data.splits import make_splits
from etude.evaluation.scores import Evaluation
from etude.gate.rule import Gate
from etude.schema.records import Rollout, Status

SPLITS = 50
REPEATS = 100  # on each split
TRAINING_ROLLOUTS = 512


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


def evaluation(name, tasks, rewards):
    rollouts = [
        Rollout(t.task_id, t.task_id, "", name, "test", 0, 0, t.fields, Status.SUCCEEDED, reward)
        for t, reward in zip(tasks, rewards, strict=True)
    ]
    return Evaluation(name, rollouts, {})


def is_promoted(rng, splits, draw):
    """With the validation that comes first, and the rewards that training would have seen."""

    def rewards(tasks):
        return np.array([draw(rng, task.fields) for task in tasks]).T

    val, test = rewards(splits.tasks["val"]), rewards(tasks := splits.tasks["test"])
    trained = rewards(splits.tasks["train"][:TRAINING_ROLLOUTS])
    earned = [min(val.min(), trained.min()), max(val.max(), trained.max())]
    sides = evaluation("v0", tasks, test[0]), evaluation("v1", tasks, test[1])
    trial = Gate(GateSettings(), splits.design).compare(*sides, 1, earned)
    return val[1].mean() > val[0].mean() and trial.passed


def promotion_rate(world, split_count=SPLITS, repeats=REPEATS):
    rows, split_by, draw = WORLDS[world]
    promoted = 0
    with TemporaryDirectory() as folder:
        Path(folder, "tasks.json").write_text(json.dumps(rows()))
        for seed in range(split_count):
            data = DataSettings(path="tasks.json", seed=seed, split_by=split_by)
            splits = make_splits(TaskSettings(agent="none:none"), data, 100, 200, Path(folder))
            rng = np.random.default_rng(seed)
            promoted += sum(is_promoted(rng, splits, draw) for _ in range(repeats))
    return promoted / (split_count * repeats)


if __name__ == "__main__":
    for name in WORLDS:
        print(f"{name} | {promotion_rate(name):.2%}", flush=True)
