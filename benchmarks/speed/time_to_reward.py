"""From a cold start to a test reward of 0.9 on the one-turn calculator, against TRL.

Both sides are tested after every 8 steps, off the clock. Nothing is chosen by the test.
"""

import time
from collections.abc import Iterator
from pathlib import Path

from against_trl import best_setting
from sides import Figure, run_measured, run_side, show
from works import SIZES, STEPS, job_of, make_project, params_of

from etude.schema.layout import Project

GOAL, MOST_ROUNDS = 0.9, 8
NAME, TARGET = f"time to a test reward of {GOAL} against TRL", 5


def measure(scratch: Path) -> Iterator[Figure]:
    versions = {f"v{at + 1}": {"from": f"v{at}"} for at in range(MOST_ROUNDS)}
    project = make_project(scratch / "reward", params_of("short") | {"versions": versions})
    if (ours := _etude_seconds(project, list(versions))) is None:
        print(f"Etude did not reach {GOAL} in {MOST_ROUNDS} rounds, so TRL is not run.")
        yield Figure(NAME, 0, TARGET)
        return
    job = job_of("short", project, MOST_ROUNDS * SIZES["short"][0])
    python, setting = best_setting("short", scratch)
    job |= setting | {"goal": GOAL, "test_every": STEPS, "started_at": time.time()}
    tests = run_side("trl_side.py", job, python)["tests"]
    for test in tests:
        show("TRL", **test)
    if tests[-1]["reward"] < GOAL:
        print("TRL had not reached the goal yet, so the true ratio is higher.")
    yield Figure(NAME, tests[-1]["seconds"] / ours, TARGET)


def _etude_seconds(project: Project, versions: list[str]) -> float | None:
    """Of `dvc repro`, with all its stages up to the version's training and their imports."""
    seconds = 0.0
    for version in versions:
        command = ["dvc", "repro", f"train@{version}"]
        seconds += run_measured(command, project.root)["process_seconds"]
        job = job_of("short", project) | {"version": version}
        reward = run_side("greedy_side.py", job)["reward"]
        show("Etude", version=version, seconds=seconds, reward=reward)
        if reward >= GOAL:
            return seconds
    return None
