"""A worker process. It is sent jobs, and answers each with spans and then an outcome."""

import asyncio
import os
import pickle
import sys
import threading
from functools import partial
from typing import Any

from etude.runner.agent.calling import describe
from etude.schema.records import Span

HEADER_BYTES = 8


def frame(message: object) -> bytes:
    content = pickle.dumps(message)
    return len(content).to_bytes(HEADER_BYTES) + content


class _Channel:
    """Takes over the standard streams, so that the agent's own printing cannot get in."""

    def __init__(self) -> None:
        self._in, self._out = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._lock = threading.Lock()
        self._job: object = None

    def read(self) -> Any:
        if not (header := self._in.read(HEADER_BYTES)):
            raise SystemExit
        return pickle.loads(self._in.read(int.from_bytes(header)))

    def write(self, message: object) -> None:
        self._out.write(frame(message))
        self._out.flush()

    def next_job(self, answer: object) -> Any:
        sys.stdout.flush()
        with self._lock:
            self.write(answer)
            self._job = self.read()
            return self._job

    def send_span(self, job: object, span: Span) -> None:
        with self._lock:
            # A thread that outlived its rollout must not add to the next one.
            if job is self._job:
                self.write(span)
                if span.kind == "reward":
                    self.read()


def main() -> None:
    channel = _Channel()
    sys.path[:], pickled = channel.read()
    try:
        program = pickle.loads(pickled)
    except Exception as error:
        channel.write(describe(error))
        return
    answer = ""
    with asyncio.Runner() as loop:
        while job := channel.next_job(answer):
            answer = loop.run(program.run(job, partial(channel.send_span, job)))


if __name__ == "__main__":
    main()
