"""How processes end: a child, with all that it started, and a command that runs until stopped."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

# The pipe's other end closes however its owner dies, and the watcher then kills its own group.
_WATCHED = '(read _; kill -KILL 0) <"/dev/fd/$0" >/dev/null 2>&1 & exec "$@"'


@contextmanager
def watched(command: Sequence[str]) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Gives the command and options that start it in a group which cannot outlast this block."""
    far_end, lifeline = os.pipe()
    try:
        options = {"pass_fds": [far_end], "start_new_session": True}
        yield ["/bin/sh", "-c", _WATCHED, str(far_end), *command], options
    finally:
        os.close(far_end)
        os.close(lifeline)


def kill_group(leader: int) -> None:
    """Kills a group, safely even after its leader's end: the watcher keeps the id in use."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


@contextmanager
def child_process(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with watched(command) as (line, own), subprocess.Popen(line, **own, **options) as process:
        try:
            yield process
        finally:
            kill_group(process.pid)


def how_it_ended(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


@contextmanager
def until_stopped() -> Iterator[None]:
    """Has Ctrl-C and SIGTERM leave the block in good order, as a success."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def wait() -> None:
    while True:
        time.sleep(1)
