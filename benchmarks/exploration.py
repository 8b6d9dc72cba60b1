"""GRPO, GiGPO and EMPO² on doors.py, over five seeds: python benchmarks/exploration.py FOLDER

Each has its preset's settings, SmolLM2-135M and the same number of episodes. It resumes.
"""

import json
import os
import sys
from pathlib import Path

import etude
from etude.config.compose import compose
from etude.evaluate.intervals import estimate_mean
from etude.pipeline.driver import drive
from etude.pipeline.driving.overrides import changed_params
from etude.pipeline.plan import plan
from etude.pipeline.script import surroundings
from etude.schema.layout import Project

REPOSITORY = Path(__file__).resolve().parents[1]
ALGORITHMS, SEEDS, ROUNDS, EPISODES = ("grpo", "gigpo", "empo2"), range(5), 12, 16


def run(folder, algorithm, seed):
    """The first round with a win, if any, and then the trained policy's success and depth."""
    player = {"captioner": "naive", "snap": True, "format_penalty": 0, "simulators": 8}
    world = {"environment": "benchmarks/doors.py:Doors", "settings": {"seed": seed}}
    overrides = {
        "seed": seed,
        "task": {"preset": "environment", "options": player | world},
        "resources": {"prompt": {"template": ""}},
        "algorithm": algorithm,
        "collect": {"tasks": 1, "group_size": EPISODES, "max_tokens": 1},
        "train": {"lr": 1e-3, "minibatches": 1, "online_steps": ROUNDS},
        "evaluate": {"val_tasks": 4, "test_tasks": 2, "samples": 16, "temperature": 1.0},
        "evaluate.max_tokens": 1,
        "versions": {"v1": {"from": "v0"}},
        "tracking.monitors": [],
    }
    project = Project(REPOSITORY, folder)
    plan(project, compose(REPOSITORY, changed_params(REPOSITORY, overrides, None)))
    drive(project, {"v1": "v0"}, ["v1"])
    rollouts = etude.load("v1", project=folder).rollouts
    wins = rollouts[rollouts.reward > 0]["round"]
    found = json.loads((project.evaluation("v1") / "metrics.json").read_text())["metrics"]
    return wins.min() + 1 if len(wins) else None, found["success"], found["depth"]


def row(folder, algorithm):
    runs = [run(Path(folder, f"{algorithm}-{seed}"), algorithm, seed) for seed in SEEDS]
    first_wins, successes, depths = zip(*runs, strict=True)
    depth = estimate_mean([[value] for value in depths])
    return [
        algorithm,
        ", ".join(str(number or "-") for number in first_wins),
        ", ".join(f"{success:.2f}" for success in successes),
        f"{depth.mean:.2f} ({depth.low:.2f} to {depth.high:.2f})",
    ]


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    os.chdir(REPOSITORY)
    with surroundings():
        rows = [row(folder, algorithm) for algorithm in ALGORITHMS]
    print(
        "Algorithm | First round with a win | Success after training | Doors passed (95% interval)"
    )
    print(*(" | ".join(cells) for cells in rows), sep="\n")
