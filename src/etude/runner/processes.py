"""Runs agents in worker processes, one rollout in each. One that hangs or crashes is replaced."""

import asyncio
import pickle
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import cloudpickle

from etude.runner import worker
from etude.runner.agent.children import child
from etude.runner.agent.program import Breakdown, Job, Program
from etude.runner.in_process import Run
from etude.runner.tracing import Send
from etude.schema.errors import InvalidCode, Killed
from etude.schema.records import Span, Status
from etude.store.types import Outcome
from etude.utils.processes import how_it_ended


class Processes:
    def __init__(self, program: Program) -> None:
        try:
            self._program: bytes = cloudpickle.dumps(program)
        except Exception as error:
            raise InvalidCode(
                f"the agent cannot be sent to a worker process: {error}. Define it in a module, "
                "or make its clients inside it."
            ) from error
        self._idle: list[_Worker] = []

    @asynccontextmanager
    async def seat(self) -> AsyncIterator[Run]:
        """A worker that has loaded the agent, so that imports take none of an attempt's time."""
        while self._idle and not self._idle[-1].is_ready:
            await self._idle.pop().end()
        taken = self._idle.pop() if self._idle else _Worker()
        try:
            if not taken.is_ready:
                await taken.start(self._program)
            yield taken.run
        finally:
            if taken.is_ready:
                self._idle.append(taken)
            else:
                await taken.end()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().end()


class _Worker:
    _process: asyncio.subprocess.Process

    def __init__(self) -> None:
        self._stack = AsyncExitStack()
        self._awaits_job = False

    @property
    def is_ready(self) -> bool:
        return self._awaits_job and self._process.returncode is None

    async def start(self, program: bytes) -> None:
        pipe = asyncio.subprocess.PIPE
        self._process = await self._stack.enter_async_context(
            child(sys.executable, "-P", "-m", worker.__name__, stdin=pipe, stdout=pipe)
        )
        self._write((sys.path, program))
        if (problem := await self._read()) != "":
            problem = problem or f"it {await self._ending()}"
            kind = Killed if self._process.returncode == -signal.SIGKILL else InvalidCode
            raise kind(f"a worker process could not load the agent: {problem}")
        self._awaits_job = True

    async def run(self, job: Job, send: Send) -> Outcome:
        self._awaits_job = False
        self._write(job)
        while isinstance(message := await self._read(), Span):
            if message.kind == "reward":
                await asyncio.to_thread(send, message)
                self._write(None)
            else:
                send(message)
        if not isinstance(message, Outcome):
            return Breakdown(Status.ERRORED, error=f"its worker process {await self._ending()}")
        self._awaits_job = True
        return message

    async def end(self) -> None:
        await self._stack.aclose()

    async def _ending(self) -> str:
        return how_it_ended(await self._process.wait())

    def _write(self, message: object) -> None:
        assert self._process.stdin
        self._process.stdin.write(worker.frame(message))

    async def _read(self) -> Any:
        """None once the worker has ended."""
        assert self._process.stdout
        try:
            size = int.from_bytes(await self._process.stdout.readexactly(worker.HEADER_BYTES))
            return pickle.loads(await self._process.stdout.readexactly(size))
        except asyncio.IncompleteReadError:
            return None
