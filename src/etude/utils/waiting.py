"""Waiting, for commands that run until they are told to stop."""

import contextlib
import signal
import time
from collections.abc import Iterator


@contextlib.contextmanager
def until_stopped() -> Iterator[None]:
    """Has Ctrl-C and SIGTERM leave the block in good order, as a success."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def wait() -> None:
    while True:
        time.sleep(1)
