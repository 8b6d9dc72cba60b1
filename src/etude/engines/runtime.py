"""How the process uses its memory and cores. The calls to the C runtime are for Linux only."""

import ctypes
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import NoReturn

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK = 2**25
_SOFT_PAUSE = 1
_WATCH_SECONDS = 0.25
_CROWDED = 0.2  # the seconds that all threads together wait for a core, in each second
# Agents wait for replies, so samplers go first, but not for so long that training stands still.
_PATIENCE_SECONDS = 5.0

_changed = threading.Condition()
_samplers: set[object] = set()
_trainers: set[object] = set()


def keep_freed_memory() -> None:
    """Has malloc keep freed pages, which the next pass would otherwise fault in again."""
    _call("mallopt", _MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
    _call("mallopt", _TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    _call("malloc_trim", 0)


def memory_size() -> int:
    """The bytes of memory that this machine has, or this container."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = [Path("/sys/fs/cgroup")]
    with suppress(OSError, IndexError):
        own = Path(Path("/proc/self/cgroup").read_text().split("0::/")[1].splitlines()[0])
        groups += [groups[0] / group for group in (own, *own.parents)]
    for group, name in product(groups, ("memory.max", "memory/memory.limit_in_bytes")):
        with suppress(OSError, ValueError):
            sizes.append(int((group / name).read_text()))
    return min(sizes)


def free_devices() -> None:
    """Frees memory for the next engine. Models hold cycles, and torch keeps what it frees."""
    gc.collect()
    return_freed_memory()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def release_openmp_threads() -> None:
    """Ends the calling thread's OpenMP team, which starts again when it is next needed.

    With more threads than cores, even idle ones, every team sleeps between two operations.
    """
    _call("omp_pause_resource_all", _SOFT_PAUSE)


@cache
def share_cores() -> None:
    """From now on, torch's threads sleep between operations whenever cores are short.

    They spin otherwise, which is a sixth faster on free cores, and many times slower once one
    spins for another that has no core. Fewer threads would help too, but would round differently.
    """
    if sys.platform == "linux":
        threading.Thread(target=_watch_cores, name="etude-cores", daemon=True).start()


def _watch_cores() -> NoReturn:
    waits: dict[Path, int] = {}
    while True:
        before, waits = waits, _nanoseconds_waited()
        if _is_crowded(before, waits):
            _stop_spinning()
        else:
            release_openmp_threads()
        time.sleep(_WATCH_SECONDS)


def _is_crowded(before: dict[Path, int], waits: dict[Path, int]) -> bool:
    waited = sum(now - before.get(thread, now) for thread, now in waits.items()) / 1e9
    return not waits or waited > _CROWDED * _WATCH_SECONDS


def _stop_spinning() -> None:
    """Starts an idle OpenMP team, since OMP_WAIT_POLICY is read only when torch is imported."""
    nothing = ctypes.CDLL(None).getpid
    _call("GOMP_parallel", nothing, None, len(os.sched_getaffinity(0)), 0)


def _nanoseconds_waited() -> dict[Path, int]:
    """How long each thread has waited for a core. Empty if the kernel does not say."""
    waits = {}
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):
            waits[file] = int(file.read_bytes().split()[1])
    return waits


def _call(name: str, *arguments: object) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def begin_sampling(sampler: object) -> None:
    with _changed:
        _samplers.add(sampler)
        _changed.wait_for(lambda: not _trainers)


def end_sampling(sampler: object) -> None:
    with _changed:
        _samplers.discard(sampler)
        _changed.notify_all()


@contextmanager
def training_lock() -> Iterator[None]:
    """Keeps this process's samplers waiting, so that they and a trainer each have every core.

    Two teams of threads at once spend their time waiting for one another, and half the cores for
    each leaves half idle whenever the agents wait.
    """
    trainer = object()
    try:
        with _changed:
            _changed.wait_for(lambda: not _samplers, _PATIENCE_SECONDS)
            _trainers.add(trainer)
        yield
    finally:
        with _changed:
            _trainers.discard(trainer)
            _changed.notify_all()
