"""Runs agents in this process, on an event loop that nothing of Etude's own waits on."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import cache
from typing import Any, TypeVar

from etude.rollouts.agent.calling import Stopped, stop
from etude.rollouts.agent.program import Job, Program
from etude.rollouts.store.types import Outcome
from etude.rollouts.tracing import Send

Result = TypeVar("Result")
Run = Callable[[Job, Send], Awaitable[Outcome]]

_GRACE_SECONDS = 1


class InProcess:
    def __init__(self, program: Program) -> None:
        self._program = program

    @asynccontextmanager
    async def seat(self) -> AsyncIterator[Run]:
        yield lambda job, send: on_agent_loop(self._program.run(job, send))

    async def close(self) -> None:
        pass


async def on_agent_loop(work: Coroutine[Any, Any, Result]) -> Result:
    loop, thread = _agent_loop()
    started: list[asyncio.Task[Any] | None] = []
    has_ended = threading.Event()

    async def watched() -> Result:
        started.append(asyncio.current_task())
        try:
            return await work
        finally:
            has_ended.set()

    try:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(watched(), loop))
    except asyncio.CancelledError:
        # Time to clean up. One that still holds the loop then will never see its cancellation.
        for _ in range(100):
            if not has_ended.is_set():
                await asyncio.sleep(_GRACE_SECONDS / 100)
        if started and asyncio.current_task(loop) is started[0]:
            stop(thread)
        raise


@cache
def _agent_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """One for the life of the process, since an agent's global async client is bound to it."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(Stopped, SystemExit, KeyboardInterrupt):
                loop.run_forever()

    thread = threading.Thread(target=run, daemon=True, name="etude-agents")
    thread.start()
    return loop, thread
