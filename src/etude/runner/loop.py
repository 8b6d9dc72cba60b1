"""A runner's time at a store: it leases attempts, keeps them alive, and hands back what is left."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from etude.config.secrets import Redactor
from etude.runner.agent.hooks import run_hook
from etude.runner.agent_loop import Displaced, on_agent_loop
from etude.runner.gateways import Gateways
from etude.runner.outbox import Outbox
from etude.runner.pools import InProcessAgentPool, SubprocessAgentPool
from etude.runner.spec import RunnerSpec
from etude.schema.errors import EtudeError, Mismatch
from etude.schema.records import Rollout, Status
from etude.store.client import ask
from etude.store.interface import PAGE_SIZE, POLL_SECONDS, Store, new_key
from etude.store.states import timed_out
from etude.store.types import Attempt, Lease, Outcome, StaleAttempt
from etude.utils.http import allow_many_connections

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0
_RELEASE_SECONDS = 5


@dataclass
class _Held:
    attempt: Attempt
    work: asyncio.Task[Rollout | None]
    is_running: bool = True


class RunnerLoop:
    """Works in a thread of its own, so that neither an agent nor its caller delays a heartbeat."""

    def __init__(
        self,
        spec: RunnerSpec,
        store: Store,
        queue: str | None,
        on_ended: Callable[[Rollout], object] = lambda rollout: None,
    ) -> None:
        self._crew, self._store, self._queue, self._on_ended = spec, store, queue, on_ended
        has_workers = spec.processes and not spec.program.command
        self._pool = (SubprocessAgentPool if has_workers else InProcessAgentPool)(spec.program)
        self._gateways, self._redact = Gateways(store), Redactor()
        self._held: dict[Lease, _Held] = {}
        self._attending: set[asyncio.Task[None]] = set()
        self._freed = asyncio.Event()
        self._leave = threading.Event()
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=lambda: asyncio.run(self._work()), daemon=True)
        self._busy_at = time.monotonic()
        self.idle_seconds = 0.0

    def __enter__(self) -> Self:
        allow_many_connections()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leave.set()
        self._thread.join()

    def check(self) -> None:
        """Raises what ended the loop early, if anything did."""
        if self._failure:
            raise self._failure

    async def _work(self) -> None:
        duties = [
            asyncio.create_task(duty) for duty in (self._take_work(), self._send_heartbeats())
        ]
        for duty in duties:
            duty.add_done_callback(self._note_failure)
        while not (self._leave.is_set() or self._failure):
            await asyncio.sleep(POLL_SECONDS)
        for task in [*duties, *(held.work for held in self._held.values())]:
            task.cancel()
        await asyncio.gather(*duties, *self._attending, return_exceptions=True)
        await self._pool.close()
        await self._gateways.close()

    def _note_failure(self, task: asyncio.Task[None]) -> None:
        self._attending.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._failure = self._failure or error

    async def _take_work(self) -> None:
        while True:
            self._freed.clear()
            keys = [new_key() for _ in range(min(self._crew.at_once - len(self._held), PAGE_SIZE))]
            attempts = await self._lease(keys) if keys else []
            for attempt in attempts:
                held = _Held(attempt, asyncio.create_task(self._attempt(attempt)))
                self._held[attempt.lease] = held
                self._attending.add(attending := asyncio.create_task(self._attend(held)))
                attending.add_done_callback(self._note_failure)
            if len(attempts) == PAGE_SIZE:
                await asyncio.sleep(0)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS * (4 if self._store.url else 1)):
                    await self._freed.wait()

    async def _lease(self, keys: list[str]) -> list[Attempt]:
        asking = asyncio.create_task(ask(self._store.lease, keys, self._queue))
        try:
            while not (await asyncio.wait([asking], timeout=_HEARTBEAT_SECONDS))[0]:
                self._note_idle()
        except asyncio.CancelledError:
            # The store may be granting them at this moment.
            with contextlib.suppress(EtudeError, TimeoutError):
                for attempt in await asyncio.wait_for(asking, _HEARTBEAT_SECONDS):
                    await self._release(attempt.lease)
            raise
        if not (attempts := asking.result()):
            self._note_idle()
        return attempts

    def _note_idle(self) -> None:
        self.idle_seconds = 0 if self._held else time.monotonic() - self._busy_at

    async def _send_heartbeats(self) -> None:
        while True:
            running = [held for held in self._held.values() if held.is_running]
            limits = [held.attempt.rules.unresponsive_seconds / 4 for held in running]
            leases = [held.attempt.lease for held in running]
            alive = await ask(self._store.heartbeat, leases) if leases else []
            for held, is_alive in zip(running, alive, strict=True):
                if held.is_running and not is_alive:
                    held.work.cancel()
            await asyncio.sleep(min([*limits, _HEARTBEAT_SECONDS]) if running else POLL_SECONDS)

    async def _attend(self, held: _Held) -> None:
        attempt, rollout = held.attempt, None
        try:
            with contextlib.suppress(asyncio.CancelledError, StaleAttempt, Displaced):
                rollout = await held.work
        finally:
            held.is_running = False
            if rollout is None:
                await self._release(attempt.lease)
            await self._after(attempt, rollout or replace(attempt.rollout, status=Status.CANCELLED))
            if rollout and rollout.status.is_final:
                self._on_ended(rollout)
            del self._held[attempt.lease]
            self._busy_at = time.monotonic()
            self._freed.set()

    async def _release(self, lease: Lease) -> None:
        with contextlib.suppress(EtudeError, TimeoutError):
            await asyncio.wait_for(ask(self._store.release, lease), _RELEASE_SECONDS)

    async def _attempt(self, attempt: Attempt) -> Rollout | None:
        """None hands the rollout back."""
        if len({attempt.rules.agent_hash, self._crew.agent_hash} - {None}) > 1:
            raise Mismatch(
                "this runner's agent is not the one that the stage trains. Give both machines the "
                "same code and the same version of Etude, and start the runner again."
            )
        if not await self._gateways.is_up(attempt):
            log.warning("The gateway at %s does not answer.", attempt.rules.gateway)
            await asyncio.sleep(_RELEASE_SECONDS)
            return None
        await self._await_last_hooks(attempt.lease)
        outbox = Outbox(self._store, attempt.lease, self._redact)
        try:
            outcome = await self._run(attempt, outbox)
        finally:
            outbox.is_open = False
        if not await self._gateways.is_up(attempt):
            return None
        self._held[attempt.lease].is_running = False
        return await outbox.finish(outcome)

    async def _await_last_hooks(self, lease: Lease) -> None:
        """Or the last attempt's hook could tear down what this one's has set up."""
        while lease.attempt > 1 and any(
            (other.queue, other.rollout_id) == (lease.queue, lease.rollout_id)
            and other.attempt < lease.attempt
            for other in self._held
        ):
            await asyncio.sleep(POLL_SECONDS)

    async def _run(self, attempt: Attempt, outbox: Outbox) -> Outcome:
        with self._gateways.job(attempt) as job:
            try:
                async with (
                    self._pool.acquire() as run,
                    asyncio.timeout(attempt.rules.timeout_seconds),
                ):
                    for hook in self._crew.hooks.before:
                        if error := await on_agent_loop(run_hook(hook, attempt.rollout)):
                            return Outcome(Status.ERRORED, error=error)
                    return await run(job, outbox.add)
            except TimeoutError:
                return timed_out(attempt.rules)

    async def _after(self, attempt: Attempt, rollout: Rollout) -> None:
        for hook in self._crew.hooks.after:
            error: str | None = "a hook did not return in time"
            with contextlib.suppress(TimeoutError, Displaced):
                async with asyncio.timeout(attempt.rules.timeout_seconds):
                    error = await on_agent_loop(run_hook(hook, rollout))
            if error:
                log.warning("Warning: after %s, %s.", rollout.rollout_id, self._redact(error))
