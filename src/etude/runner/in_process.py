"""Runs agents in this process."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from etude.runner.agent.program import Job, Program
from etude.runner.agent_loop import on_agent_loop
from etude.runner.tracing import Send
from etude.store.types import Outcome

Run = Callable[[Job, Send], Awaitable[Outcome]]


class InProcess:
    def __init__(self, program: Program) -> None:
        self._program = program

    @asynccontextmanager
    async def seat(self) -> AsyncIterator[Run]:
        yield lambda job, send: on_agent_loop(self._program.run(job, send))

    async def close(self) -> None:
        pass
