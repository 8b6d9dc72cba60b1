"""The process that runs a run's stages in turn. A stage that fails ends it, as it would its own."""

import gc
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

from etude.resident.channel import STOP, receive, send, use_streams
from etude.resident.leftovers import ProcessState
from etude.resident.owner import Identity
from etude.schema.errors import InvalidCode

_ECHO_SECONDS = 1.0
_STAGES_FOR_FULL_COLLECTION = 8
_forgotten: set[str] = set()


class _NeedsOwnProcess(BaseException):
    """No failure, so nothing on its way out reports it."""


@contextmanager
def alone_if_code_fails() -> Iterator[None]:
    """Gives the stage back to its script, since some code cannot be imported twice in a process."""
    try:
        yield
    except InvalidCode:
        if _forgotten:
            raise _NeedsOwnProcess from None
        raise


def serve(
    run: Callable[[Identity, list[str]], bool], free: Callable[[], None], memory: int
) -> None:
    """Calls `run` with the owner and each stage's arguments, and then `free`, until it is False.

    `memory` is the machine's, in bytes.
    """
    channel, lifeline, owner = socket.socket(fileno=int(sys.argv[1])), *sys.argv[2:]
    for descriptor in (channel.fileno(), int(lifeline)):
        os.set_inheritable(descriptor, False)
    threading.Thread(target=_die_with, args=(int(lifeline),), daemon=True).start()
    _hear_ctrl_c_once()
    finished = count(1)
    try:
        while (message := receive(channel))[0]:
            request, streams = message
            use_streams(streams)
            sys.argv[:] = request["argv"]
            os.environ.update({"DVC_STAGE": request["name"]} if request["name"] else {})
            before = ProcessState()
            if not run(json.loads(owner), request["arguments"]):
                return
            if reason := before.why_spoiled(memory):
                print(f"The next stage starts anew, since the project {reason}.", file=sys.stderr)
                return
            _forgotten.update(before.own_modules())
            before.restore()
            with suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
            use_streams()
            send(channel, 0)
            # While DVC records the stage. What is left is mostly imports, and slow to search.
            if next(finished) % _STAGES_FOR_FULL_COLLECTION == 0:
                gc.unfreeze()
            free()
            gc.freeze()
    except _NeedsOwnProcess:
        send(channel, "alone")


def _hear_ctrl_c_once() -> None:
    """A terminal sends it to this process and to the stage's script, which passes it on."""
    heard_at = -_ECHO_SECONDS

    def interrupt(*_: object) -> None:
        nonlocal heard_at
        if time.monotonic() - heard_at >= _ECHO_SECONDS:
            heard_at = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(STOP, interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupt)


def _die_with(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGKILL)
