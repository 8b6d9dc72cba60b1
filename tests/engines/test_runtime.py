"""A function that is not found is skipped in silence, and only speed would show it."""

import ctypes
import platform

import pytest
import torch

from etude.engines import runtime


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other systems lack them")
def test_each_function_that_is_asked_for_exists(monkeypatch):
    names = []
    monkeypatch.setattr(runtime, "_call", lambda name, *_: names.append(name))
    runtime.keep_freed_memory()
    runtime.return_freed_memory()
    if torch.backends.openmp.is_available():
        runtime.release_openmp_threads()
        runtime._stop_spinning()
    assert {name for name in names if hasattr(ctypes.CDLL(None), name)} == set(names) != set()


def test_cores_count_as_short_unless_threads_are_seen_not_to_wait():
    before = {"a": 10**9, "gone": 10**9}
    assert not runtime._is_crowded(before, {"a": 10**9 + 10**6, "new": 10**9})
    assert runtime._is_crowded(before, {"a": 10**9 + 10**8})
    assert runtime._is_crowded(before, {})
