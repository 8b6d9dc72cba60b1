"""Whether the store's memory stays flat, and its dequeue as fast, as it fills.

One store grows to 100,000 finished rollouts of two calls each, and then to as many more that wait.
Dequeues on it take turns with dequeues on a nearly empty store, so that whatever else slows the
machine slows both.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

import etude
from etude.schema.records import Call
from etude.store.interface import Store, new_key
from etude.store.types import Lease

MAX_GROWTH_MIB = 5
MAX_SLOWDOWN = 1.25
STEPS, PROBES, BATCH = 5, 500, 50

TASK = {"question": "A shop has 12 boxes of 34 pens. How many pens?", "answer": 408}
WON = etude.Outcome("succeeded", 1.0)
CALL = Call(
    rollout_id="",
    attempt=1,
    index=0,
    model="model",
    weights_id="base",
    trainable=True,
    messages=[{"role": "user", "content": TASK["question"]}],
    response={"role": "assistant", "content": "calc(12 * 34)"},
    prompt_ids=list(range(1000, 1080)),
    completion_ids=list(range(2000, 2012)),
    logprobs=[-1 / 3] * 12,
    temperature=1.0,
    sampling={"top_p": 1.0},
    finish_reason="stop",
    started_at=0.0,
    ended_at=1.0,
)


def complete(store: Store, lease: Lease) -> None:
    for _ in range(2):
        _, index = store.begin_calls(lease, 1)
        store.add_calls(lease, [replace(CALL, rollout_id=lease.rollout_id, index=index)], "")
    store.finish(lease, WON)


def add_waiting(store: Store) -> None:
    store.enqueue([TASK], group_size=BATCH)


def add_finished(store: Store) -> None:
    add_waiting(store)
    for attempt in store.lease([new_key() for _ in range(BATCH)], None):
        complete(store, attempt.lease)


def dequeue_seconds(store: Store) -> float:
    store.enqueue([TASK])
    started = time.perf_counter()
    attempt = store.dequeue()
    seconds = time.perf_counter() - started
    complete(store, attempt.lease)
    return seconds


def probe(store: Store, folder: Path) -> tuple[float, float]:
    """Prints a line, and returns resident MiB and dequeue's time as a multiple of a new store's."""
    with TemporaryDirectory() as other, etude.open_store(Path(other) / "new.db") as new:
        pairs = [(dequeue_seconds(store), dequeue_seconds(new)) for _ in range(PROBES)]
    full, empty = (median(column) for column in zip(*pairs, strict=True))
    finished, waiting = (sum(1 for _ in store.query(status=s)) for s in ("succeeded", "queued"))
    memory = psutil.Process().memory_info().rss / 2**20
    disk = sum(path.stat().st_size for path in folder.iterdir()) / 2**20
    print(
        f"{finished:>8} {waiting:>8} {memory:>7.1f} MiB {disk:>5.0f} MiB {full * 1e6:>5.0f} µs "
        f"{full / empty:>9.2f} x",
        flush=True,
    )
    return memory, full / empty


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=100_000)
    batches = parser.parse_args().rollouts // STEPS // BATCH
    print(f"{'finished':>8} {'waiting':>8} {'memory':>11} {'disk':>9} {'dequeue':>8} against new")
    readings = []
    with TemporaryDirectory() as name, etude.open_store(Path(name) / "store.db") as store:
        for grow in [add_finished] * STEPS + [add_waiting] * STEPS:
            for _ in range(batches):
                grow(store)
            readings.append(probe(store, Path(name)))
    memories, slowdowns = zip(*readings, strict=True)
    growth, slowdown = max(memories) - memories[0], max(slowdowns)
    print(f"Memory grew {growth:.1f} MiB. At worst a dequeue took {slowdown:.2f} times as long.")
    if growth > MAX_GROWTH_MIB or slowdown > MAX_SLOWDOWN:
        sys.exit(f"Missed the target of at most {MAX_GROWTH_MIB} MiB and {MAX_SLOWDOWN} times.")


if __name__ == "__main__":
    main()
