"""How the pipeline grows with its calls, tasks, tokens and versions.

A tiny model leaves the pipeline's own cost, which a real one would hide.
"""

import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from random import Random

from default_run import repro
from sides import REPOSITORY, Figure, Json, require, run_measured, run_side, show
from works import make_project

from etude.schema.files import read_json
from etude.schema.layout import CALLS_FILE, LEDGER_FILE, ROLLOUTS_FILE
from etude.schema.records import Call
from etude.schema.tables import CALLS, ROLLOUTS

sys.path.append(str(REPOSITORY))
from tests.support.models import save_tiny_model
from tests.support.records import make_call, make_rollout

CALL_COUNT, TURNS, GROUP_SIZE = 1_000_000, 4, 8
# "About ten times" the time, and "flat" memory, both allow a tenth for noise.
LINEAR, FLAT = 11, 1.1


def measure(scratch: Path) -> Iterator[Figure]:
    save_tiny_model("llama", scratch / "tiny")
    config = scratch / "tiny/config.json"
    config.write_text(config.read_text().replace('embeddings": 512', 'embeddings": 4096'))
    yield _adapt(scratch)
    for what, sizes in {"tasks": (16, 160), "tokens": (40, 400)}.items():
        small, large = (_round(scratch, **{what: size}) for size in sizes)
        yield Figure(f"ten times the {what}: {LINEAR} times over it", LINEAR * small / large, 1)
    yield from _versions(scratch)


def _params(scratch: Path, tasks: int = 16, tokens: int = 40, versions: int = 1) -> Json:
    return {
        "task": {
            "agent": "agents:Chatter",
            "generator": "agents:topics",
            "options": {"tokens": tokens, "turns": TURNS},
        },
        "model": {"path": str(scratch / "tiny"), "device": "cpu", "max_model_len": 4096},
        "data": {"generated_tasks": 10 * tasks},
        "collect": {"tasks": tasks, "group_size": GROUP_SIZE, "max_tokens": tokens // 10},
        "evaluate": {"val_tasks": tasks, "test_tasks": tasks, "max_tokens": tokens // 10},
        "versions": {f"v{at + 1}": {"from": f"v{at}"} for at in range(versions)},
    }


def _round(scratch: Path, **size: int) -> float:
    """Without imports, whose fixed cost would flatter the ratio."""
    folder = scratch / "round"
    make_project(folder, _params(scratch, **size), "plan", "tasks", "setup")
    side = run_side("etude_side.py", {"project": str(folder)})
    show("one round", **size, **side["stages"], prompt_tokens=side["prompt_tokens"])
    shutil.rmtree(folder)
    return float(side["seconds"])


def _versions(scratch: Path) -> Iterator[Figure]:
    runs = {}
    for count in (3, 30):
        project = make_project(scratch / f"{count}", _params(scratch, tasks=4, versions=count))
        whole, processes = repro(project.root)
        peaks = {name: max(run["peak"] for run in found) for name, found in processes.items()}
        show(f"{count} versions", seconds=whole["process_seconds"], **peaks)
        # Only where one process runs every stage could a leak add up.
        tuned = run_side("tune_side.py", _params(scratch, tasks=4, versions=count))
        show(f"{count} versions in etude.tune", **tuned)
        runs[count] = whole["process_seconds"], peaks | {"tune": tuned["gigabytes"]}
    (short, before), (long, after) = runs.values()
    growth = max(after[name] / before[name] for name in before)
    yield Figure(f"ten times the versions: {LINEAR} times over it", LINEAR * short / long, 1)
    yield Figure(f"30 versions: {FLAT} over the most that memory grew", FLAT / growth, 1)


def _adapt(scratch: Path) -> Figure:
    project = make_project(scratch / "adapt", _params(scratch), "plan")
    names, folder = [f"rollout-{at}" for at in range(CALL_COUNT // TURNS)], project.rollouts("v1")
    rollouts = (make_rollout(n, at % 3, f"group-{at // GROUP_SIZE}") for at, n in enumerate(names))
    ROLLOUTS.write(folder / ROLLOUTS_FILE, rollouts)
    CALLS.write(folder / CALLS_FILE, (call for name in names for call in _conversation(name)))
    whole = run_measured([sys.executable, "stages/adapt.py", "v1"], project.root)
    show(f"adapting {CALL_COUNT:,} calls", **whole)
    trained = read_json(project.samples("v1") / LEDGER_FILE)["trained"]
    require(trained == len(names), f"{trained} rollouts were adapted")
    shutil.rmtree(project.root)
    return Figure("adapting a million calls: 2 GB over its memory", 2 / whole["gigabytes"], 1)


def _conversation(name: str) -> Iterator[Call]:
    """Each turn adds 24 tokens and gets 8."""
    tokens, messages = list(Random(name).randbytes(32 * TURNS)), []
    reply = {"role": "assistant", "content": "a reply " * 4}
    for turn in range(TURNS):
        messages = [*messages, {"role": "user", "content": f"{name} says something " * 3}]
        end = 32 * (turn + 1)
        call = make_call(name, turn, tokens[: end - 8], tokens[end - 8 : end])
        yield replace(call, messages=messages, response=reply)
        messages = [*messages, reply]
