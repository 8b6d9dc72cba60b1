"""The worker process that runs an agent. While a rollout runs, it sends the parent its spans."""

import asyncio
import pickle
import sys
import threading
from functools import partial
from multiprocessing.connection import Connection

from etude.runner.agent.calling import describe_error
from etude.runner.agent.harness import AgentHarness, RolloutRequest
from etude.schema.errors import InvalidCode
from etude.schema.records import Span
from etude.store.types import Outcome
from etude.utils.worker_loop import connect_to_parent, send, serve


class _Handler:
    def __init__(self, parent: Connection) -> None:
        self._parent, self._loop, self._lock = parent, asyncio.Runner(), threading.Lock()
        self._request: RolloutRequest | None = None

    def load(self, path: list[str], pickled: bytes) -> None:
        sys.path[:] = path
        self._harness: AgentHarness = pickle.loads(pickled)

    def run(self, request: RolloutRequest) -> Outcome:
        self._request = request
        try:
            return self._loop.run(self._harness.run(request, partial(self._send_span, request)))
        finally:
            with self._lock:
                self._request = None

    def _send_span(self, request: RolloutRequest, span: Span) -> None:
        with self._lock:
            # A thread that outlived its rollout must not add to the next one.
            if request is self._request:
                send(self._parent, span)
                if span.kind == "reward":
                    self._parent.recv()  # once the store has it


if __name__ == "__main__":
    parent = connect_to_parent()
    serve(_Handler(parent), lambda error: InvalidCode(describe_error(error)), parent)
