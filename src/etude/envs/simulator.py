"""An environment in a worker process, which is worth reusing since it may take seconds to start."""

import sys
from typing import Any

from etude.envs import worker
from etude.envs.interface import SimulatorError
from etude.schema.errors import PolicyFailure
from etude.schema.records import Json
from etude.utils.workers import Worker, WorkerDied

_CLOSE_SECONDS = 2


class Simulator(Worker):
    """A worker whose methods are those of an environment, which its first call makes."""

    recoverable = (PolicyFailure,)

    def __init__(self, name: str, settings: Json) -> None:
        super().__init__("-P", "-m", worker.__name__)
        self._start: tuple[object, ...] | None = (name, settings, sys.path)

    def exchange(self, method: str, arguments: tuple[object, ...]) -> Any:
        try:
            if start := self._start:
                self._start = None
                super().exchange("start", start)
            return super().exchange("forward", (method, *arguments))
        except WorkerDied as death:
            raise SimulatorError(f"the simulator {death}") from None

    def wind_down(self) -> None:
        if self.is_usable:
            self.wait(_CLOSE_SECONDS)
