"""What SFT and GRPO each add on ScienceWorld: python benchmarks/warm_start.py FOLDER

It runs examples/scienceworld.yaml in FOLDER, and then scores every version on the test variations,
whichever validation prefers. It resumes.
"""

import sys
import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

from etude.cli.eval import Evaluator
from etude.config.compose import compose
from etude.config.layers import read_layer
from etude.evaluation.scores import estimate_mean, pair
from etude.pipeline.entrypoint import entrypoint
from etude.pipeline.executors.local import LocalExecutor
from etude.schema.layout import ROLLOUTS_FILE, Project
from etude.schema.tables import ROLLOUTS

REPOSITORY = Path(__file__).resolve().parents[1]


def tested(project, config, version, spare):
    """The gate has scored the best version and v0 already."""
    found = [f for f in (project.test(version), spare) if (f / ROLLOUTS_FILE).exists()]
    if not found:
        Evaluator(project, config, spare).score(version, "test")
    return list(ROLLOUTS.read((found[0] if found else spare) / ROLLOUTS_FILE))


def by_success(rollouts):
    return [replace(rollout, reward=rollout.metrics.get("success")) for rollout in rollouts]


def change(before, after):
    paired = pair(before, after, 0.0)
    gain = estimate_mean([[gain] for gain in paired.gains.values()])
    interval = f"{gain.mean:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})"
    return f"{fmean(paired.before.values()):.3f} to {fmean(paired.after.values()):.3f} | {interval}"


if __name__ == "__main__":
    folder, began = Path(sys.argv[1]).resolve(), time.monotonic()
    project = Project(REPOSITORY, folder)
    with entrypoint():
        config = compose(REPOSITORY, read_layer(REPOSITORY / "examples/scienceworld.yaml"))
        parents = {name: line.parent for name, line in config.versions.items()}
        LocalExecutor(project, config).run()
        print(f"The run took {(time.monotonic() - began) / 60:.1f} minutes.")
        tests = {v: tested(project, config, v, folder / f"test-{v}") for v in ("v0", *parents)}
    print("Step | Success | Gain (95% interval) | Score / 100 | Gain (95% interval)")
    for before, after in [("v0", "v1"), *product(("v1", "v0"), [*parents][1:])]:
        ends = tests[before], tests[after]
        print(f"{before} to {after}", change(*map(by_success, ends)), change(*ends), sep=" | ")
