"""Runs each side of a comparison in a process of its own, which may have its own environment."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
Json = dict[str, Any]


class Figure(NamedTuple):
    """More is better, so a limit's ratio is what is allowed over what was measured."""

    name: str
    ratio: float
    target: float


def peer_pythons() -> list[Path]:
    """TRL's environments, oldest first. They also hold the stock Transformers and PEFT."""
    if found := sorted(HERE.parent.glob(".envs/trl-*/bin/python")):
        return found
    raise SystemExit("The peers are not installed. Use `make bench`.")


def run_side(script: str, job: Json, python: Path | str = sys.executable, **variables: str) -> Json:
    """What the side reports, with its whole process's time and peak memory."""
    with TemporaryDirectory() as scratch:
        job_file = Path(scratch, "job.json")
        job_file.write_text(json.dumps(job))
        command = [Path(python).absolute(), HERE / script, job_file]
        whole = run_measured(command, Path(scratch), **variables)
        return json.loads(job_file.with_name("result.json").read_text()) | whole


def be_side(work: Callable[[Json], Json]) -> None:
    job_file = Path(sys.argv[1])
    result = work(json.loads(job_file.read_text()))
    job_file.with_name("result.json").write_text(json.dumps(result))


def run_measured(command: list[Any], folder: Path, **variables: str) -> Json:
    """Memory is that of the largest process. The output is shown only after a failure."""
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "DVC_NO_ANALYTICS": "1"}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | quiet | {"PATH": path, "PYTHONPATH": str(HERE)} | variables
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-I", HERE / "peak.py", *command],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    if done.returncode:
        raise SystemExit(f"{done.stdout[-4000:].decode(errors='replace')}\n{command} failed.")
    seconds = time.perf_counter() - began
    return {"process_seconds": seconds, "gigabytes": float(done.stdout.split()[-1])}


def require(holds: bool, what: str) -> None:
    if not holds:
        raise SystemExit(f"The sides did not do the same work: {what}.")


def show(what: str, **values: Any) -> None:
    parts = (f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in values.items())
    print(f"{what}: {', '.join(parts)}", flush=True)
