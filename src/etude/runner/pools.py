"""The two places where a runner runs its agent: this process, or worker processes."""

import asyncio
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import cloudpickle

from etude.runner import worker
from etude.runner.agent.calling import on_agent_loop
from etude.runner.agent.harness import AgentHarness, RolloutRequest, RunnerFault
from etude.runner.tracing import SendSpan
from etude.schema.errors import InvalidCode, Killed
from etude.schema.records import Span, Status
from etude.store.types import Outcome
from etude.utils.workers import Worker, WorkerDied, WorkerPool

RunRollout = Callable[[RolloutRequest, SendSpan], Awaitable[Outcome]]


class InProcessAgentPool:
    """Runs every rollout in this process, on the agents' event loop."""

    def __init__(self, harness: AgentHarness) -> None:
        self._harness = harness

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[RunRollout]:
        yield lambda request, send: on_agent_loop(self._harness.run(request, send))

    async def close(self) -> None:
        pass


class SubprocessAgentPool:
    """Runs one rollout in each worker process. One that hangs or crashes is replaced."""

    def __init__(self, harness: AgentHarness) -> None:
        try:
            self._pickled: bytes = cloudpickle.dumps(harness)
        except Exception as error:
            raise InvalidCode(
                f"the agent cannot be sent to a worker process: {error}. Define it in a module, "
                "or make its clients inside it."
            ) from error
        self._pool = WorkerPool(lambda: _AgentWorker("-P", "-m", worker.__name__))

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[RunRollout]:
        """Lends a worker that has loaded the agent, so imports take none of an attempt's time."""
        with self._pool.lease() as taken:
            try:
                if not taken.is_loaded:
                    await taken.load(self._pickled)
                yield taken.run
            finally:
                if not taken.is_usable:
                    await taken.kill()

    async def close(self) -> None:
        await asyncio.to_thread(self._pool.close)


class _AgentWorker(Worker):
    is_loaded = False

    async def load(self, pickled: bytes) -> None:
        try:
            await self.acall("load", sys.path, pickled)
        except InvalidCode as error:
            raise InvalidCode(f"a worker process could not load the agent: {error}") from None
        except WorkerDied as death:
            kind = Killed if death.status == -signal.SIGKILL else InvalidCode
            raise kind(f"a worker process could not load the agent: it {death}") from None
        self.is_loaded = True

    async def run(self, request: RolloutRequest, send: SendSpan) -> Outcome:
        self._on_span = send
        try:
            outcome: Outcome = await self.acall("run", request)
        except InvalidCode as error:
            return RunnerFault(Status.ERRORED, error=f"its worker process failed with {error}")
        except WorkerDied as death:
            return RunnerFault(Status.ERRORED, error=f"its worker process {death}")
        return outcome

    def receive(self) -> Any:
        while isinstance(message := super().receive(), Span):
            self._on_span(message)
            if message.kind == "reward":
                self.send(None)
        return message
