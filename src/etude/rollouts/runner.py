"""Runs an agent on the store's queued rollouts, many at once, in this process."""

import asyncio
import contextlib
import copy
import inspect
import resource
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from etude.config.settings import RunnerSettings
from etude.rollouts.agent import LLM, Agent, read_result, wanted_arguments
from etude.rollouts.gateway import Gateway
from etude.rollouts.server import serving
from etude.rollouts.store import Lease, Outcome, Store
from etude.schema.errors import PolicyFailure
from etude.schema.records import Json, Rollout, Span, Status

_FILES_PER_ROLLOUT = 8


@dataclass(frozen=True)
class Runner:
    agent: Agent
    store: Store
    gateway: Gateway
    settings: RunnerSettings
    failure_reward: float

    def drain(self, on_finished: Callable[[Rollout], None]) -> None:
        """Runs until the queue is empty, or until `on_finished` raises."""
        _allow_open_files(1024 + _FILES_PER_ROLLOUT * self.settings.concurrency)
        with serving(self.gateway.app) as origin:
            asyncio.run(self._drain(origin, on_finished))

    async def _drain(self, origin: str, on_finished: Callable[[Rollout], None]) -> None:
        async def work() -> None:
            while leased := self.store.dequeue():
                rollout = await self._attempt(origin, *leased)
                if rollout.status.is_final:
                    on_finished(rollout)

        await asyncio.gather(*(work() for _ in range(self.settings.concurrency)))

    async def _attempt(self, origin: str, rollout: Rollout, lease: Lease) -> Rollout:
        outcome = await self._run(rollout.task, self.gateway.endpoint(origin, lease))
        fault = self.gateway.take_fault(lease)
        # An agent may cope with a full context, but its reward says nothing if the sampler broke.
        if fault and (fault.status is Status.ERRORED or outcome.status is Status.ERRORED):
            outcome = fault
        if outcome.status in (Status.FAILED, Status.CONTEXT_EXCEEDED):
            outcome = replace(outcome, reward=self.failure_reward)
        if outcome.reward is not None:
            now, attributes = time.time(), {"reward": outcome.reward}
            span = Span(lease.rollout_id, lease.attempt, 0, "reward", "final", attributes, now, now)
            self.store.record(lease, span)
        return self.store.finish(lease, outcome, self.settings.max_attempts)

    async def _run(self, task: Json, llm: LLM) -> Outcome:
        offered = {"task": copy.deepcopy(task), "llm": llm}
        arguments = {name: offered[name] for name in wanted_arguments(self.agent)}
        deadline = asyncio.timeout(self.settings.timeout_seconds)
        try:
            async with deadline:
                result = await _call(self.agent, arguments)
            return Outcome(Status.SUCCEEDED, *read_result(result))
        except PolicyFailure as failure:
            return Outcome(Status.FAILED, error=str(failure))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (worker := asyncio.current_task()) and worker.cancelling():
                raise
            if deadline.expired():
                limit = f"{self.settings.timeout_seconds:g} s (runners.timeout_seconds)"
                return Outcome(Status.TIMED_OUT, error=f"no result within {limit}")
            return Outcome(Status.ERRORED, error=_describe(error, llm))


async def _call(agent: Agent, arguments: dict[str, Any]) -> object:
    if inspect.iscoroutinefunction(agent):
        return await agent(**arguments)
    future: Future[object] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(agent(**arguments))
        except StopIteration as error:
            # asyncio refuses this one, and would wait for ever.
            future.set_exception(RuntimeError("StopIteration").with_traceback(error.__traceback__))
        except BaseException as error:
            future.set_exception(error)

    # A daemon thread and no pool: a hung agent must hold up neither the others nor the exit.
    threading.Thread(target=run, daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result


def _describe(error: BaseException, llm: LLM) -> str:
    """The error and the line of the agent that it came through, without the attempt's key."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [at for at, frame in enumerate(frames) if frame.filename == __file__]
    agent_frames = frames[ours[-1] + 1 :]
    where = f" ({agent_frames[0].name}, line {agent_frames[0].lineno})" if agent_frames else ""
    return f"{type(error).__name__}: {error}{where}".replace(llm.api_key, "[key]")


def _allow_open_files(count: int) -> None:
    """Each rollout holds both ends of a connection, and default limits go as low as 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < count:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(count, hard) if hard > 0 else count, hard)
            )
