"""Sampling alone, against Transformers' `generate` and vLLM's CPU build."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from sides import REPOSITORY, Figure, Json, peer_pythons, require, run_side, show
from works import done_by_etude

VLLM = REPOSITORY / ".venv-vllm-test/bin/python"
ROWS = {"short": (16, 64), "long": (32, 64)}  # in one call of `generate`


def measure(scratch: Path) -> Iterator[Figure]:
    for work, choices in ROWS.items():
        job, _ = done_by_etude(work, scratch)
        ours = _sample(job, "etude")
        tries = [_sample(job | {"rows": rows}, "generate", peer_pythons()[-1]) for rows in choices]
        yield _compare(f"{work}: sampling against generate", ours, tries)
        if VLLM.with_name("vllm").exists():
            yield _compare(f"{work}: sampling against vLLM", ours, [_sample(job, "vllm", VLLM)])
        else:
            print("vLLM's CPU build is not installed, so it is left out.")


def _sample(job: Json, engine: str, *python: Path) -> Json:
    side = run_side("sampler_side.py", job | {"engine": engine}, *python)
    shown = {"seconds": side["seconds"], "mean_reply": fmean(side["lengths"])}
    show(f"{job['work']}, {engine}", rows=job.get("rows", "all"), **shown)
    return side


def _compare(name: str, ours: Json, tries: list[Json]) -> Figure:
    theirs = min(tries, key=lambda side: side["seconds"])
    require(len(ours["lengths"]) == len(theirs["lengths"]), "the replies differ in number")
    require(0.85 < sum(ours["lengths"]) / sum(theirs["lengths"]) < 1.15, "replies' lengths")
    return Figure(name, theirs["seconds"] / ours["seconds"], 1)
