"""Times collect plus train beside TRL's GRPOTrainer, one side at a time, on the same work.

Usage: python benchmarks/against_trl.py TRL_PYTHON...
Each TRL is tried for one step, and the fastest then does all the work.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml
from one_turn import prompt

from etude.data.splits import draw
from etude.engines.hub import model_folder
from etude.pipeline.plans import TrainPlan
from etude.schema.layout import Project
from etude.schema.tables import TASKS

HERE = Path(__file__).resolve().parent
TARGET = 10
TASK_COUNT, GROUP_SIZE, STEPS, MAX_TOKENS = 32, 8, 8, 16
PARAMS = {
    "task": {"preset": "calculator", "agent": "one_turn.py:solve"},
    "model": {"preset": "smollm2-135m", "device": "cpu"},
    "collect": {"tasks": TASK_COUNT, "group_size": GROUP_SIZE, "max_tokens": MAX_TOKENS},
    "train": {"minibatches": STEPS},
    "versions": {"v1": {"from": "v0"}},
}


def prepare(folder: Path) -> Path:
    """Makes Etude's project, and writes the same work for TRL."""
    shutil.copytree(HERE.parent / "conf", folder / "conf")
    shutil.copy(HERE / "one_turn.py", folder)
    (folder / "params.yaml").write_text(yaml.safe_dump(PARAMS))
    for stage in ("plan", "tasks", "setup"):
        subprocess.run([sys.executable, HERE.parent / f"stages/{stage}.py"], cwd=folder, check=True)
    project = Project(folder)
    plan = TrainPlan.read(project.plan("train", "v1"))
    tasks = draw(list(TASKS.read(project.tasks("train"))), plan.seed, 0, TASK_COUNT)
    work = {
        "model": str(model_folder(plan.model, folder)),
        "tasks": [{"prompt": prompt(t.fields), "answer": t.fields["answer"]} for t in tasks],
        "group_size": GROUP_SIZE,
        "steps": STEPS,
        "max_tokens": MAX_TOKENS,
        "lr": plan.train.lr,
    }
    (folder / "work.json").write_text(json.dumps(work))
    return folder / "work.json"


def measure(command: list[Any], folder: Path, steps: int) -> dict[str, Any]:
    began = time.perf_counter()
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command[1]} failed")
    result = json.loads((folder / "result.json").read_text())
    if len(result["rewards"]) != TASK_COUNT * GROUP_SIZE * steps // STEPS:
        raise SystemExit(f"{result['name']} did other work than was asked")
    gigabytes = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return result | {"process_seconds": time.perf_counter() - began, "gigabytes": gigabytes}


def main(trl_pythons: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        work, out = prepare(folder), folder / "result.json"

        def trl(python: str, steps: int) -> dict[str, Any]:
            command = [Path(python).absolute(), HERE / "trl_side.py", work, out, str(steps)]
            return measure(command, folder, steps)

        trials = {python: trl(python, 1) for python in trl_pythons}
        ours = measure([sys.executable, HERE / "etude_side.py", out], folder, STEPS)
        fastest = trl(min(trials, key=lambda python: trials[python]["seconds"]), STEPS)
    print(
        "side        rollouts  steps  seconds  s/rollout  with imports  peak GB  threads  "
        "reply tokens  reward"
    )
    for side in [*trials.values(), fastest, ours]:
        per_rollout = side["seconds"] / len(side["rewards"])
        print(
            f"{side['name']:<11} {len(side['rewards']):8} {side['steps']:6}  "
            f"{side['seconds']:7.1f} {per_rollout:10.3f} "
            f"{side['process_seconds']:13.1f} {side['gigabytes']:8.1f} {side['threads']:8} "
            f"{fmean(side['lengths']):13.1f} {fmean(side['rewards']):7.2f}"
        )
    ratio = fastest["seconds"] / ours["seconds"]
    print(f"Etude is {ratio:.1f} times as fast as {fastest['name']}; the target is {TARGET}.")
    entry = {"name": "one-turn calculator against TRL", "ratio": ratio, "target": TARGET}
    (HERE / "results.json").write_text(json.dumps([entry], indent=2) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
