"""Runs agents in this process."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from etude.rollouts.agent.program import Job, Program
from etude.rollouts.runner.agent_loop import on_agent_loop
from etude.rollouts.store.types import Outcome
from etude.rollouts.tracing import Send

Run = Callable[[Job, Send], Awaitable[Outcome]]


class InProcess:
    def __init__(self, program: Program) -> None:
        self._program = program

    @asynccontextmanager
    async def seat(self) -> AsyncIterator[Run]:
        yield lambda job, send: on_agent_loop(self._program.run(job, send))

    async def close(self) -> None:
        pass
