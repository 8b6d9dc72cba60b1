"""Asks the C runtime for what Python and torch have no call for. Only Linux has these."""

import ctypes
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK = 2**25
_SOFT_PAUSE = 1


def keep_freed_memory() -> None:
    """Or each pass hands its tensors' pages to the system, and the next faults them in again."""
    _call("mallopt", _MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
    _call("mallopt", _TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    _call("malloc_trim", 0)


def dismiss_helper_threads() -> None:
    """Ends the calling thread's OpenMP team, which starts again when it is next needed.

    With more threads than cores, even idle ones, every team sleeps between two operations.
    """
    _call("omp_pause_resource_all", _SOFT_PAUSE)


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
