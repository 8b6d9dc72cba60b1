"""Collecting and training on each one-turn work, against TRL at its best setting."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import fmean

from sides import Figure, Json, peer_pythons, require, run_side, show
from works import done_by_etude

SPEED_TARGETS = {"short": 20, "long": 2}
ROWS = (2, 4, 8)  # in one forward and backward pass


def measure(scratch: Path) -> Iterator[Figure]:
    for work, target in SPEED_TARGETS.items():
        job, ours = done_by_etude(work, scratch)
        show(f"{work}, Etude", **_summary(ours), **ours["stages"], trained=ours["trained"])
        python, rows = best_setting(work, scratch)
        theirs = run_side("trl_side.py", job | {"rows": rows}, python)
        show(f"{work}, {theirs['name']}", rows=rows, **_summary(theirs))
        for key in ("steps", "threads", "prompt_tokens"):
            require(ours[key] == theirs[key], f"{key} {ours[key]} and {theirs[key]}")
        require(len(ours["lengths"]) == len(theirs["lengths"]), "the rollouts differ in number")
        require(0.85 < sum(ours["lengths"]) / sum(theirs["lengths"]) < 1.15, "replies' lengths")
        require(work == "short" or ours["trained"] == len(ours["lengths"]), "groups tied")
        yield Figure(f"{work}: speed against TRL", theirs["seconds"] / ours["seconds"], target)
        yield Figure(f"{work}: memory against TRL", theirs["gigabytes"] / ours["gigabytes"], 2)


@cache
def best_setting(work: str, scratch: Path) -> tuple[Path, int]:
    """By one step each: the rows on the oldest TRL, and then the version."""
    job, _ = done_by_etude(work, scratch)

    @cache
    def seconds(python: Path, rows: int) -> float:
        trial = run_side("trl_side.py", job | {"rows": rows, "steps": 1}, python)
        show(f"{work}, one step of {trial['name']}", rows=rows, **_summary(trial))
        return float(trial["seconds"])

    rows = min(ROWS, key=lambda rows: seconds(peer_pythons()[0], rows))
    return min(peer_pythons(), key=lambda python: seconds(python, rows)), rows


def _summary(side: Json) -> Json:
    shown = {key: side[key] for key in ("seconds", "process_seconds", "gigabytes")}
    return shown | {"mean_reply": fmean(side["lengths"])}
