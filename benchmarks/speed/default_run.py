"""The default `dvc repro`, and how much of it is not model arithmetic."""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import yaml
from sides import HERE, REPOSITORY, Figure, Json, run_measured, show
from works import make_project

IMPORTS_ALLOWED, SECONDS_ALLOWED = 6, 8 * 60


def measure(scratch: Path) -> Iterator[Figure]:
    params = yaml.safe_load((REPOSITORY / "params.yaml").read_text())
    root = make_project(scratch / "default", params).root
    imports = [_import_seconds(root) for _ in range(3)]
    whole, processes = repro(root)
    one_import = median(imports + [_import_seconds(root) for _ in range(3)])
    for name, runs in processes.items():
        totals = {key: float(sum(run[key] for run in runs)) for key in ("seconds", "arithmetic")}
        show(name, runs=len(runs), **totals)
    arithmetic = sum(run["arithmetic"] for runs in processes.values() for run in runs)
    rest = whole["process_seconds"] - arithmetic
    show("default run", **whole, arithmetic=arithmetic, one_import=one_import)
    show("all but arithmetic", seconds=rest, imports=rest / one_import)
    print((root / "report/summary.txt").read_text())
    allowed = IMPORTS_ALLOWED * one_import
    yield Figure("default run: 6 imports over all but arithmetic", allowed / rest, 1)
    yield Figure("default run: 8 minutes over it", SECONDS_ALLOWED / whole["process_seconds"], 1)


def repro(root: Path) -> tuple[Json, dict[str, list[Json]]]:
    """The whole run, and its Python processes by the names of their scripts."""
    log, processes = root.with_suffix(".log"), defaultdict(list)
    log.write_text("")
    path = os.pathsep.join([str(HERE / "clock"), str(HERE)])
    whole = run_measured(["dvc", "repro"], root, PYTHONPATH=path, CLOCK_LOG=str(log))
    for entry in map(json.loads, log.read_text().splitlines()):
        processes[entry["name"]].append(entry)
        # The resident process is no child of dvc's, so the whole run's peak lacks it.
        peak = entry["peak"] / (2**30 if sys.platform == "darwin" else 2**20)
        whole["gigabytes"] = max(whole["gigabytes"], peak)
    return whole, processes


def _import_seconds(folder: Path) -> float:
    command = [sys.executable, "-c", "import torch, transformers, peft"]
    return float(run_measured(command, folder)["process_seconds"])
