"""Etude's collect, adapt and train stages, in the project in the current folder."""

import importlib
import json
import sys
import time
from pathlib import Path

import torch

import etude
from etude.pipeline import run_stage

# The stages import these late, and neither side's timing includes its imports.
LATE_IMPORTS = (
    "one_turn",
    "etude.pipeline.train",
    "etude.engines.embedded.policy",
    "etude.engines.embedded.trainer",
)


def main(result_file: Path) -> None:
    for module in LATE_IMPORTS:
        importlib.import_module(module)
    began = time.perf_counter()
    for stage in ("collect", "adapt", "train"):
        run_stage(stage, "v1")
    seconds = time.perf_counter() - began
    rollouts, calls, _ = etude.load("v1")
    result = {
        "name": "Etude",
        "seconds": seconds,
        "steps": json.loads(Path("runs/v1/checkpoint/version.json").read_text())["step"],
        "threads": torch.get_num_threads(),
        "rewards": rollouts.reward.tolist(),
        "lengths": calls.completion_ids.map(len).tolist(),
    }
    result_file.write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
