"""Serves an app on loopback, in a thread of its own so that no agent can block it."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

_HOST = "127.0.0.1"


@contextmanager
def serving(app: FastAPI) -> Iterator[str]:
    """Yields the server's origin, on a free port."""
    _bypass_proxies()
    config = uvicorn.Config(
        app,
        log_level="error",
        lifespan="off",
        ws="none",
        # Longer than any client's, so that no connection closes under a request.
        timeout_keep_alive=3600,
    )
    server = uvicorn.Server(config)
    # asyncio turns Nagle's algorithm off only on sockets that name their protocol.
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind((_HOST, 0))
        listener.listen(config.backlog)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://{_HOST}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def _bypass_proxies() -> None:
    """HTTP clients would otherwise send the agent's calls to a proxy named in the environment."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if hosts != "*" and _HOST not in hosts.split(","):
        os.environ["no_proxy"] = f"{hosts},{_HOST}".lstrip(",")
