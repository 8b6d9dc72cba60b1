"""A run's steps as Prefect tasks, and Etude's log as theirs."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from prefect import State, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import MissingContextError
from prefect.states import Completed, Failed

from etude.config.secrets import concealed
from etude.pipeline.executors.dvc.run import Result
from etude.schema.display import printable
from etude.schema.errors import EtudeError, TransientError

log = logging.getLogger(__name__)

_STATE_NAMES = {"done": "Completed", "cached": "Cached", "stopped": "Stopped"}


class Tasks:
    def __init__(self, retry_seconds: Sequence[float]) -> None:
        self._retry_seconds = list(retry_seconds)
        self._rows: list[str] = []

    def perform(self, name: str, step: Callable[[], Result]) -> Result:
        outcomes: list[Result | EtudeError] = []

        # DVC decides whether a stage needs to run, so Prefect caches nothing.
        @task(
            name=name.partition("@")[0],
            task_run_name=name,
            cache_policy=NO_CACHE,
            retries=len(self._retry_seconds),
            retry_delay_seconds=self._retry_seconds or 0,
            retry_condition_fn=lambda *_: isinstance(outcomes[-1], TransientError),
        )
        def attempt() -> State[Any]:
            outcomes.append("done")
            try:
                outcomes[-1] = result = step()
            except EtudeError as error:
                # Not raised, since Prefect would bury the message under a traceback.
                outcomes[-1] = error
                log.error("%s", error)
                return Failed(message=printable(concealed(str(error))))
            return Completed(name=_STATE_NAMES[result])

        began = time.monotonic()
        state = attempt(return_state=True)
        self._rows.append(f"| {name} | {state.name} | {time.monotonic() - began:.0f} |")
        if isinstance(outcome := outcomes[-1], EtudeError):
            raise outcome
        state.result()  # raises any other exception
        return outcome

    def table(self) -> str:
        return "\n".join(["| Task | State | Seconds |", "| --- | --- | --- |", *self._rows])


class _ToPrefect(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Other threads belong to no run.
        with suppress(MissingContextError):
            get_run_logger().log(record.levelno, "%s", printable(concealed(record.getMessage())))


@contextmanager
def logging_to_prefect() -> Iterator[None]:
    """Each line goes to the task that is running, or else to the flow."""
    ours, handler = logging.getLogger("etude"), _ToPrefect()
    ours.addHandler(handler)
    propagate, ours.propagate = ours.propagate, False
    try:
        yield
    finally:
        ours.propagate = propagate
        ours.removeHandler(handler)
