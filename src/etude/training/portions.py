"""Reads a round a few whole groups at a time, so that memory does not grow with its calls."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude.schema.layout import CALLS_FILE, ROLLOUTS_FILE
from etude.schema.records import Call, Rollout
from etude.schema.tables import CALLS, ROLLOUTS, open_parquet

_RECORDS = 1024


def portions(folder: Path) -> Iterator[tuple[list[Rollout], dict[str, list[Call]]]]:
    """Rollouts, and the calls of each in order. Calls that come early in their file wait."""
    last = {group: at for at, (group,) in enumerate(_rows(folder / ROLLOUTS_FILE, "group_id"))}
    counts = Counter(name for (name,) in _rows(folder / CALLS_FILE, "rollout_id"))
    unread, waiting = CALLS.read(folder / CALLS_FILE), defaultdict[str, list[Call]](list)
    rollouts: list[Rollout] = []
    calls: dict[str, list[Call]] = {}
    size = end = 0
    for at, rollout in enumerate(ROLLOUTS.read(folder / ROLLOUTS_FILE)):
        name = rollout.rollout_id
        while len(waiting[name]) < counts[name]:
            call = next(unread)
            waiting[call.rollout_id].append(call)
        rollouts.append(rollout)
        calls[name] = sorted(waiting.pop(name), key=lambda call: call.index)
        size, end = size + 1 + counts[name], max(end, last[rollout.group_id])
        if at == end and size >= _RECORDS:
            yield rollouts, calls
            rollouts, calls, size = [], {}, 0
    if rollouts:
        yield rollouts, calls


def with_trainable_calls(folder: Path) -> set[str]:
    rows = _rows(folder / CALLS_FILE, "rollout_id", "trainable")
    return {name for name, is_trainable in rows if is_trainable}


def _rows(path: Path, *columns: str) -> Iterator[tuple[Any, ...]]:
    with open_parquet(path) as file:
        for batch in file.iter_batches(columns=columns):
            yield from zip(*(batch[name].to_pylist() for name in columns), strict=True)
