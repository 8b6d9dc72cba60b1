"""Uploads to an MLflow server, which may take as long as their size needs while it is alive."""

import os
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etude.schema.files import size_of
from etude.tracking.connection import TIMEOUT_VARIABLE, in_background, is_server, ping

# A server answers only once it has passed the whole file on to its own storage.
_SLOWEST_BYTES_A_SECOND = 10**6
_SECONDS_BETWEEN_PINGS = 10


def upload(client: Any, run_id: str, path: Path, folder: str) -> None:
    """Logs a file or a folder under its own name, in a folder of the run's artifacts."""

    def send() -> None:
        if path.is_dir():
            client.log_artifacts(run_id, str(path), f"{folder}/{path.name}")
        else:
            client.log_artifact(run_id, str(path), folder)

    if not is_server(client.tracking_uri):
        send()
        return
    with _timeout_raised(size_of(path) // _SLOWEST_BYTES_A_SECOND) as usual:
        sent = in_background(send)
        while not wait([sent], _SECONDS_BETWEEN_PINGS).done:
            try:
                ping(lambda: client, usual)
            except Exception:
                # Once more, since a server that is busy with the upload may miss one.
                if not sent.done():
                    ping(lambda: client, usual)
        sent.result()


@contextmanager
def _timeout_raised(seconds: int) -> Iterator[int]:
    """Gives the usual timeout. MLflow's uploads take theirs only from the environment."""
    usual = os.environ[TIMEOUT_VARIABLE]
    os.environ[TIMEOUT_VARIABLE] = str(int(usual) + seconds)
    try:
        yield int(usual)
    finally:
        os.environ[TIMEOUT_VARIABLE] = usual
