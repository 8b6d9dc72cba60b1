"""The event loop that the user's code runs on, which nothing of Etude's own waits for."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from etude.runner.agent.calling import Stopped, stop

Result = TypeVar("Result")

_GRACE_SECONDS = 1
_TICK_SECONDS = 0.01
# Stands for one piece of work, and is set when that has ended.
_ticket: ContextVar[threading.Event | None] = ContextVar("ticket", default=None)


class Displaced(Exception):
    """Other work blocked the loop for good, so this work is not to blame for failing."""


class _AgentLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(self._make_task)
        self._owners: WeakKeyDictionary[object, threading.Event | None] = WeakKeyDictionary()
        self._awaited: dict[threading.Event, Future[Any]] = {}
        self.abandoned_by: threading.Event | None = None
        self._thread = threading.Thread(target=self._serve, daemon=True, name="etude-agents")
        self._thread.start()

    def _serve(self) -> None:
        while True:
            with contextlib.suppress(Stopped, SystemExit, KeyboardInterrupt):
                self._loop.run_forever()

    def _make_task(self, loop: Any, work: Any, /, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(work, loop=loop, **options)
        self._owners[task] = _ticket.get()
        return task

    async def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        ticket = threading.Event()

        async def watched() -> Result:
            _ticket.set(ticket)
            self._owners[asyncio.current_task()] = ticket
            try:
                return await work
            finally:
                ticket.set()

        self._awaited[ticket] = future = asyncio.run_coroutine_threadsafe(watched(), self._loop)
        # Work that is cancelled before it begins would be reported as never awaited.
        future.add_done_callback(lambda _: self._loop.call_soon_threadsafe(_discard, work))
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            await self._see_it_end(ticket)
            if self.abandoned_by not in (None, ticket):
                raise Displaced from None
            raise
        finally:
            del self._awaited[ticket]

    async def _see_it_end(self, ticket: threading.Event) -> None:
        """Gives cancelled work time to clean up, and frees the loop if that work blocks it."""
        has_turned, was_stopped = threading.Event(), False
        self._loop.call_soon_threadsafe(has_turned.set)
        began = held_since = time.monotonic()
        holder = None
        while not (ticket.is_set() or self.abandoned_by):
            await asyncio.sleep(_TICK_SECONDS)
            if has_turned.is_set() and time.monotonic() - began > _GRACE_SECONDS:
                return
            if (current := asyncio.current_task(self._loop)) is not holder:
                holder, held_since = current, time.monotonic()
            owner = self._owners.get(holder) if holder else None
            # Other work may block the loop until its own deadline.
            is_ours = owner is ticket or owner not in self._awaited
            if is_ours and time.monotonic() - held_since > _GRACE_SECONDS * (1 + was_stopped):
                if was_stopped:
                    self.abandoned_by = ticket
                    for future in list(self._awaited.values()):
                        future.cancel()
                else:
                    stop(self._thread)
                    was_stopped = True


def _discard(work: Any) -> None:
    if not (work.cr_running or work.cr_suspended):
        work.close()


_lock = threading.Lock()
_loops: list[_AgentLoop] = []


async def on_agent_loop(work: Coroutine[Any, Any, Result]) -> Result:
    """The loop lasts as long as it can, since an agent's global async client is bound to it."""
    with _lock:
        if not _loops or _loops[0].abandoned_by:
            _loops[:] = [_AgentLoop()]
        loop = _loops[0]
    return await loop.run(work)
