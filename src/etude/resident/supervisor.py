"""The host's parent, which passes stages to it, says how they ended, and ends it with the run.

It is a process apart, since the host may hang or be killed, and only a parent learns its status.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from select import select
from typing import Any

from etude.resident.channel import STOP, receive, send, use_streams
from etude.resident.owner import Identity, is_alive, living

_POLL_SECONDS = 0.1
# Time for servers to give back their shared memory and temporary files, which outlast a kill.
_GRACE_SECONDS = 30


class Supervisor:
    """Serves one stage at a time, until the owner or the host ends, or a stage's script dies."""

    def __init__(self, listener: socket.socket, owner: Identity, host: str) -> None:
        self._listener, self._owner = listener, living(owner)
        self._context: str | None = None
        self._channel, theirs = socket.socketpair()
        # This end closes however this process dies, and the host then kills itself.
        far_end, self._lifeline = os.pipe()
        passed = [theirs.fileno(), far_end]
        line = [sys.executable, "-P", "-m", host, *map(str, passed), json.dumps(owner)]
        with theirs:
            self._host = subprocess.Popen(line, pass_fds=passed)

    def run(self) -> None:
        client, status = None, None
        try:
            while self._first_to_speak(self._listener):
                client = self._listener.accept()[0]
                if (status := self._serve(client)) != 0:
                    break
                client.close()
        finally:
            self._end_host()
            shutil.rmtree(Path(self._listener.getsockname()).parent, ignore_errors=True)
        if client:
            send(client, status or self._host.returncode)

    def _serve(self, client: socket.socket) -> Any:
        """0 if the host can take another stage."""
        request, streams = receive(client)
        if not isinstance(request, dict):
            return None
        self._context = self._context or request["context"]
        send(client, is_taken := request["context"] == self._context)
        if is_taken:
            send(self._channel, request, streams)
        for stream in streams:
            os.close(stream)
        if not is_taken:
            return 0
        while self._first_to_speak(self._channel, client) is client and receive(client)[0]:
            self._host.send_signal(signal.SIGINT)
        if not select([self._channel], [], [], 0)[0]:
            self._host.send_signal(STOP)
            return None
        if (status := receive(self._channel)[0]) == 0:
            send(client, 0)
            return 0
        # It is on its way out, which a stage may take its time for.
        while self._host.poll() is None and is_alive(self._owner):
            with suppress(subprocess.TimeoutExpired):
                self._host.wait(_POLL_SECONDS)
        return status

    def _first_to_speak(self, *channels: socket.socket) -> socket.socket | None:
        """None once the owner or the host has ended."""
        while is_alive(self._owner) and self._host.poll() is None:
            if ready := select(channels, [], [], _POLL_SECONDS)[0]:
                return ready[0]
        return None

    def _end_host(self) -> None:
        self._channel.close()
        with suppress(subprocess.TimeoutExpired):
            self._host.wait(_GRACE_SECONDS)
        self._host.kill()
        self._host.wait()


def main(listener: str, owner: str, host: str) -> None:
    # Ctrl-C is for the host. A handler, unlike SIG_IGN, is not passed on to it.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)
    supervisor = Supervisor(socket.socket(fileno=int(listener)), json.loads(owner), host)
    use_streams()
    supervisor.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
