"""Each algorithm on the default run, with the same rollouts: python benchmarks/algorithms.py FOLDER

Only `algorithm` differs from params.yaml. Each has a project of its own in FOLDER, and resumes.
"""

import json
import sys
import time
from pathlib import Path

import etude
from etude.config.compose import compose
from etude.config.overrides import changed_params
from etude.evaluation.results import read_result
from etude.pipeline.entrypoint import entrypoint
from etude.pipeline.executors.local import LocalExecutor
from etude.schema.files import read_json
from etude.schema.layout import Project

REPOSITORY = Path(__file__).resolve().parents[1]


def well_formed(folder, version):
    rollouts = etude.load(version, split="test", project=folder).rollouts
    return rollouts.metrics.map(lambda text: json.loads(text).get("well_formed", 0)).mean()


def row(folder, algorithm):
    project, began = Project(REPOSITORY, folder), time.monotonic()
    overrides = {"algorithm": algorithm, "tracking.monitors": []}
    config = compose(REPOSITORY, changed_params(REPOSITORY, overrides, None))
    LocalExecutor(project, config).run()
    report = read_json(project.report / "metrics.json")
    results = [read_result(project, name) for name in config.versions]
    return [
        algorithm,
        f"{sum(r.trained for r in results)} of {sum(r.requested for r in results)}",
        "{baseline_reward:.3f} to {best_reward:.3f}".format(**report),
        "{gain:+.3f} ({gain_low:+.3f} to {gain_high:+.3f})".format(**report),
        f"{well_formed(folder, 'v0'):.3f} to {well_formed(folder, report['best']):.3f}",
        f"{time.monotonic() - began:.0f} s",
    ]


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    with entrypoint():
        rows = [
            row(Path(folder, name).resolve(), name)
            for name in names or ["grpo", "sft", "dpo", "ppo"]
        ]
    print("Algorithm | Trained on | Test reward | Gain (95% interval) | Well formed | Time")
    print(*(" | ".join(cells) for cells in rows), sep="\n")
