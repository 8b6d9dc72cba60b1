"""The messages between a stage's script, the supervisor and the host, and where they meet."""

import json
import os
import signal
import socket
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from etude.resident.owner import Identity
from etude.schema.identity import digest

STANDARD_STREAMS = (0, 1, 2)
# Stops a stage as Ctrl-C does, even in a background job, which ignores SIGINT.
STOP = signal.SIGUSR2
_SIZE = 1024


def address_of(owner: Identity) -> Path:
    """The run's socket. Its folder is a temporary one, since a socket's path must be short."""
    name = digest(os.getuid(), socket.gethostname(), owner)
    return Path(tempfile.gettempdir(), f"etude-{name}", "socket")


def is_private(folder: Path) -> bool:
    found = folder.lstat()
    return found.st_uid == os.getuid() and found.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700


def send(channel: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    """Sends a short message. If the other side has gone, the next `receive` says so."""
    with suppress(OSError):
        socket.send_fds(channel, [json.dumps(message).encode().ljust(_SIZE)], descriptors)


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """The next message and the descriptors that came with it, or None once the other has gone."""
    with suppress(OSError, ValueError):
        data, descriptors, _, _ = socket.recv_fds(channel, _SIZE, len(STANDARD_STREAMS))
        return json.loads(data), descriptors
    return None, []


def use_streams(descriptors: Sequence[int] = ()) -> None:
    """Makes these the standard streams. With none it lets go of them, so that pipes can end."""
    descriptors = descriptors or [os.open(os.devnull, os.O_RDWR) for _ in STANDARD_STREAMS]
    for descriptor, stream in zip(descriptors, STANDARD_STREAMS, strict=True):
        os.dup2(descriptor, stream)
        os.close(descriptor)
