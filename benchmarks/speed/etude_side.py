"""Etude's collect, adapt and train stages."""

import importlib
import json
import os
import time
from pathlib import Path

import torch
from sides import Json, be_side

import etude
from etude.pipeline import run_stage

# The stages import these late, and neither side's timing includes its imports.
LATE_IMPORTS = (
    "agents",
    "etude.pipeline.stages.train",
    "etude.engines.embedded.sampler",
    "etude.engines.embedded.trainer",
)


def collect_and_train(job: Json) -> Json:
    os.chdir(job["project"])
    for module in LATE_IMPORTS:
        importlib.import_module(module)
    stages = {}
    for stage in ("collect", "adapt", "train"):
        began = time.perf_counter()
        run_stage(stage, "v1")
        stages[stage] = time.perf_counter() - began
    calls = etude.load("v1").calls
    return {
        "seconds": sum(stages.values()),
        "stages": stages,
        "steps": json.loads(Path("runs/v1/checkpoint/version.json").read_text())["step"],
        "trained": json.loads(Path("runs/v1/samples/ledger.json").read_text())["trained"],
        "threads": torch.get_num_threads(),
        "prompt_tokens": int(calls.prompt_ids.map(len).sum()),
        "lengths": calls.completion_ids.map(len).tolist(),
    }


if __name__ == "__main__":
    be_side(collect_and_train)
