"""Lets a sampler and a trainer in one process take turns, so that each has every core.

Two teams of threads at once spend their time waiting for one another, and half the cores for each
leaves half idle whenever the agents wait.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Agents wait for replies, so samplers go first, but not for so long that training stands still.
_PATIENCE_SECONDS = 5.0

_changed = threading.Condition()
_samplers: set[object] = set()
_trainers: set[object] = set()


def wait_to_sample(sampler: object) -> None:
    with _changed:
        _samplers.add(sampler)
        _changed.wait_for(lambda: not _trainers)


def rest(sampler: object) -> None:
    with _changed:
        _samplers.discard(sampler)
        _changed.notify_all()


@contextmanager
def training_turn() -> Iterator[None]:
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
