"""GRPO, GiGPO and EMPO² on doors.py, over five seeds: python benchmarks/exploration.py FOLDER

All start from a SmolLM2-135M that has been taught to name a door at random, and have their presets'
settings and the same number of episodes. It resumes.
"""

import itertools
import json
import os
import sys
from pathlib import Path

from doors import DOORS, ROOMS, question

import etude
from etude.agents.player import FORMAT_RULES
from etude.config.compose import compose
from etude.config.overrides import changed_params
from etude.evaluation.scores import estimate_mean
from etude.pipeline.entrypoint import entrypoint
from etude.pipeline.stages.adapt import adapt
from etude.pipeline.stages.collect import collect
from etude.pipeline.stages.evaluate import evaluate
from etude.pipeline.stages.plan import plan
from etude.pipeline.stages.setup import setup
from etude.pipeline.stages.tasks import tasks
from etude.pipeline.stages.train import train
from etude.schema.files import write_jsonl
from etude.schema.layout import Project

REPOSITORY = Path(__file__).resolve().parents[1]
ALGORITHMS, SEEDS, ROUNDS, EPISODES = ("grpo", "gigpo", "empo2"), range(5), 12, 16


def trained(folder, seed, **sections):
    """The validation metrics of v1, sampled at temperature 1."""
    player = {"captioner": "naive", "snap": True, "format_penalty": 0}
    world = {"environment": "benchmarks/doors.py:Doors", "settings": {"seed": seed}}
    overrides = {
        "seed": seed,
        "task": {"preset": "environment", "options": player | world},
        "resources": {"prompt": {"template": ""}},
        "collect": {"tasks": 1, "group_size": EPISODES, "max_tokens": 2},
        "evaluate": {"samples": 16, "temperature": 1.0, "max_tokens": 2},
        "tracking.monitors": [],
    }
    project = Project(REPOSITORY, folder)
    if not (metrics := project.evaluation("v1") / "metrics.json").exists():
        plan(project, compose(REPOSITORY, changed_params(REPOSITORY, overrides | sections, None)))
        tasks(project)
        setup(project)
        for stage in (collect, adapt, train, evaluate):
            stage(project, "v1")
    return json.loads(metrics.read_text())["metrics"]


def guesser(folder):
    """A checkpoint that has imitated all 81 ways through the house."""

    def conversation(way):
        yield {"role": "system", "content": FORMAT_RULES["naive"]}
        for room, door in zip(ROOMS, way, strict=True):
            yield {"role": "user", "content": question(room)}
            yield {"role": "assistant", "content": door}

    ways = itertools.product(DOORS, repeat=len(ROOMS))
    write_jsonl(file := folder / "ways.jsonl", ({"messages": [*conversation(w)]} for w in ways))
    algorithm = {"preset": "sft", "file": str(file), "batch_size": 81}
    trained(folder / "guesser", 0, algorithm=algorithm, train={"lr": 5e-4, "epochs": 12})
    return folder / "guesser/runs/v1/checkpoint"


def row(folder, start, algorithm):
    first_wins, found = [], []
    for seed in SEEDS:
        place = folder / f"{algorithm}-{seed}"
        steps = {"lr": 5e-4, "minibatches": 1, "online_steps": ROUNDS}
        found.append(trained(place, seed, start=str(start), algorithm=algorithm, train=steps))
        rollouts = etude.load("v1", project=place).rollouts
        first_wins.append(min(rollouts[rollouts.reward > 0]["round"] + 1, default="-"))
    depth = estimate_mean([[metrics["depth"]] for metrics in found])
    return [
        algorithm,
        ", ".join(map(str, first_wins)),
        ", ".join(f"{metrics['success']:.2f}" for metrics in found),
        f"{depth.mean:.2f} ({depth.low:.2f} to {depth.high:.2f})",
    ]


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    os.chdir(REPOSITORY)
    with entrypoint():
        start = guesser(folder)
        rows = [row(folder, start, algorithm) for algorithm in ALGORITHMS]
    print("Algorithm | First round with a win | Success at the end | Doors passed (95% interval)")
    print(*(" | ".join(cells) for cells in rows), sep="\n")
