"""The time and memory that freezing takes, as the traffic grows tenfold.

Each size is a log of thirty days, whose calls have 80 prompt ids and 12 sampled ones. Half are in
sessions of four. A third of the replies have a score, and a tenth of the sessions. A new process
finds the cut as `plan` does, and then freezes it and draws the tasks as `tasks` does.
"""

import argparse
import random
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from tempfile import TemporaryDirectory

from etude.config.plans import FreezePlan, TasksPlan
from etude.config.settings import REPLAY_AGENT, DataSettings, TaskSettings, TrafficSettings
from etude.production.freezing import freeze, present_cut
from etude.schema.files import size_of
from etude.schema.identity import digest
from etude.schema.layout import Project
from etude.schema.records import Call
from etude.schema.traffic import BASE, Feedback, ServedCall
from etude.traffic.log import TrafficLog

MAX_BYTES = 2e9
MAX_SLOWDOWN = 1.3  # of a call, from one size to the next
DAYS, BATCH = 30, 10_000
WORDS = [digest(number)[: 3 + number % 6] for number in range(5000)]


def calls(numbers: range, size: int) -> Iterator[ServedCall]:
    draw, began = random.Random(numbers.start), time.time() - (DAYS + 2) * 86_400
    for number in numbers:
        at, visit = began + number / size * DAYS * 86_400, number // 4
        call = Call(
            *("", 0, 0, "model", BASE, True),
            messages=[{"role": "user", "content": " ".join(draw.choices(WORDS, k=50))}],
            response={"role": "assistant", "content": " ".join(draw.choices(WORDS, k=8))},
            prompt_ids=draw.choices(range(50_000), k=80),
            completion_ids=draw.choices(range(50_000), k=12),
            logprobs=[-draw.random() for _ in range(12)],
            temperature=1.0,
            sampling={},
            finish_reason="stop",
            started_at=at,
            ended_at=at,
        )
        session, user = f"session-{visit}" if visit % 2 else None, f"user-{visit % (size // 20)}"
        yield ServedCall(digest(number), call, BASE, session, user, {"domain": str(visit % 10)})


def fill(project: Project, size: int) -> None:
    with TrafficLog(TrafficLog.folder_of(project)) as log:
        for first in range(0, size, BATCH):
            numbers = range(first, min(first + BATCH, size))
            log.add_calls(calls(numbers, size))
            log.add_feedback(Feedback(0, digest(n), score=n % 2) for n in numbers[::3])
            sessions = (f"session-{n // 4}" for n in numbers[4::80])
            log.add_feedback(Feedback(0, session=name, score=1) for name in sessions)


def measure(project: Project) -> tuple[float, float, float, int]:
    """The seconds of `plan` and of `tasks`, those on the processor, and the peak memory."""
    settings, began, busy = TrafficSettings(), time.perf_counter(), time.process_time()
    cut, found = present_cut(project, settings)
    found.check()
    planned = time.perf_counter()
    plan = TasksPlan(
        hashes={},
        task=TaskSettings(agent=REPLAY_AGENT),
        data=DataSettings(),
        val_tasks=100,
        test_tasks=200,
        traffic=FreezePlan(cut=cut, max_episodes=settings.max_episodes),
    )
    freeze(project, plan)
    peak = getrusage(RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return planned - began, time.perf_counter() - planned, time.process_time() - busy, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[10_000, 100_000, 1_000_000])
    print("| Calls | Log, MB | Snapshot, MB | plan, s | tasks, s | CPU, s | Peak memory, MB |")
    print("| --- " * 7 + "|")
    costs, peaks = [], []
    for size in sorted(parser.parse_args().sizes):
        with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            fill(project := Project(Path(folder)), size)
            *seconds, peak = pool.submit(measure, project).result()
            files = size_of(TrafficLog.folder_of(project)), size_of(project.snapshot)
        cells = [*(f"{n / 1e6:,.0f}" for n in files), *(f"{n:.2f}" for n in seconds)]
        print(f"| {size:,} | {' | '.join(cells)} | {peak / 1e6:,.0f} |", flush=True)
        costs.append(seconds[-1] / size)
        peaks.append(peak)
    slowdown = max((after / before for before, after in pairwise(costs)), default=1)
    if max(peaks) > MAX_BYTES or slowdown > MAX_SLOWDOWN:
        sys.exit(f"FAIL: {max(peaks) / 1e6:,.0f} MB, and {slowdown:.2f} times the time for a call.")


if __name__ == "__main__":
    main()
