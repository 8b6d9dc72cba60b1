"""An agent and its judge, run once: from a job to its outcome."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from etude.runner.agent.calling import call, describe
from etude.runner.agent.command import Command, CommandFailed, read_output
from etude.runner.agent.results import read_response, read_reward
from etude.runner.tracing import Send, recording
from etude.schema.errors import InputError, InvalidCode, MissingValue, PolicyFailure
from etude.schema.records import Rollout, Status
from etude.schema.resources import LLM, Resource
from etude.store.types import Outcome
from etude.utils.signatures import wanted_arguments


@dataclass(frozen=True)
class Job:
    rollout: Rollout
    llm: LLM | None
    resources: dict[str, Resource]  # with the auxiliary models


class Breakdown(Outcome):
    """An error that nothing the model said can have caused."""


@dataclass(frozen=True)
class WithOptions:
    """A class, and the keywords to make its instance with."""

    kind: type
    options: dict[str, Any]


def instance_of(given: object) -> object:
    given, options = (given.kind, given.options) if isinstance(given, WithOptions) else (given, {})
    try:
        return given(**options) if isinstance(given, type) else given
    except InputError:
        raise
    except Exception as error:
        raise InvalidCode(
            f"{getattr(given, '__name__', '')}() failed with {describe(error)}. Fix that, or give "
            "an instance in place of the class."
        ) from error


class Program:
    def __init__(self, agent: object, judge: Callable[..., Any] | None = None) -> None:
        self._given, self._judge = agent, judge
        self.command = agent if isinstance(agent, Command) else None
        self._instance = None if self.command else instance_of(agent)
        self._methods = {} if self.command else _methods_of(self._instance)
        # An agent may have room for only so many rollouts, and the rest would wait on the clock.
        self.capacity: int | None = getattr(self._instance, "max_rollouts", None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker makes its own instance of a class, since a client cannot be pickled."""
        return Program, (self._given, self._judge)

    def check(self, resources: Collection[str] | None) -> None:
        for method in self._methods.values():
            wanted_arguments(method, "agent", resources)
        if self._judge is not None:
            wanted_arguments(self._judge, "judge", resources)

    def close(self) -> None:
        """An instance that was given is its owner's to close."""
        if self._instance is not self._given and hasattr(self._instance, "close"):
            self._instance.close()

    async def run(self, job: Job, send: Send) -> Outcome:
        """Never raises: whoever cancels it has stopped waiting for it."""
        kind = Outcome
        try:
            with recording(send):
                result = await self._act(job)
                if self._judge is None:
                    return read_reward(result, "agent")
                kind = Breakdown
                response, metrics = read_response(result)
                verdict = await _call(self._judge, "judge", job, response=response)
                return read_reward(verdict, "judge", metrics)
        except BaseException as error:
            cause = _cause_in(error)
            if isinstance(cause, PolicyFailure):
                return Outcome(Status.FAILED, error=str(cause))
            is_ours = isinstance(cause, CommandFailed | InputError)
            return kind(Status.ERRORED, error=str(cause) if is_ours else describe(cause))

    async def _act(self, job: Job) -> object:
        if self.command:
            printed = await self.command.run(job.rollout.task, _policy(job), job.resources)
            return read_output(printed, is_judged=self._judge is not None)
        method = self._methods["training" if job.rollout.split == "train" else "validation"]
        return await _call(method, "agent", job)


def _cause_in(error: BaseException) -> BaseException:
    """Of a task group's errors, one that is not the policy's, if there is one."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    return min(map(_cause_in, error.exceptions), key=lambda e: isinstance(e, PolicyFailure))


def _methods_of(agent: object) -> dict[str, Callable[..., Any]]:
    training = getattr(agent, "training_rollout", agent)
    if not callable(training):
        raise InvalidCode(
            f"the agent is {agent!r:.60}. Give a function, or a class with a method named "
            "training_rollout."
        )
    return {"training": training, "validation": getattr(agent, "validation_rollout", training)}


async def _call(function: Callable[..., Any], role: str, job: Job, **others: object) -> object:
    # Copies, so that nothing that an agent does to its task can reach its judge.
    task = copy.deepcopy(job.rollout.task)
    own = {"task": task, "rollout": replace(job.rollout, task=task), "resources": {**job.resources}}
    offered = {**job.resources, **own, **others}
    wanted = wanted_arguments(function, role, job.resources)
    arguments = {name: _policy(job) if name == "llm" else offered[name] for name in wanted}
    return await call(function, arguments)


def _policy(job: Job) -> LLM:
    if job.llm is None:
        raise MissingValue('the agent needs a model. Give it the resource {"llm": etude.LLM(...)}.')
    return job.llm
