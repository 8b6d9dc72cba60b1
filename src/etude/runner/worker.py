"""The worker process that runs an agent. While a rollout runs, it sends the parent its spans."""

import asyncio
import pickle
import sys
import threading
from functools import partial
from multiprocessing.connection import Connection

from etude.runner.agent.calling import describe
from etude.runner.agent.program import Job, Program
from etude.schema.errors import InvalidCode
from etude.schema.records import Span
from etude.store.types import Outcome
from etude.utils.worker_loop import connect_to_parent, send, serve


class _Handler:
    def __init__(self, parent: Connection) -> None:
        self._parent, self._loop, self._lock = parent, asyncio.Runner(), threading.Lock()
        self._job: Job | None = None

    def load(self, path: list[str], pickled: bytes) -> None:
        sys.path[:] = path
        self._program: Program = pickle.loads(pickled)

    def run(self, job: Job) -> Outcome:
        self._job = job
        try:
            return self._loop.run(self._program.run(job, partial(self._send_span, job)))
        finally:
            with self._lock:
                self._job = None

    def _send_span(self, job: Job, span: Span) -> None:
        with self._lock:
            # A thread that outlived its rollout must not add to the next one.
            if job is self._job:
                send(self._parent, span)
                if span.kind == "reward":
                    self._parent.recv()  # once the store has it


if __name__ == "__main__":
    parent = connect_to_parent()
    serve(_Handler(parent), lambda error: InvalidCode(describe(error)), parent)
