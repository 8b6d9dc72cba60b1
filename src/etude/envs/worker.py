"""The worker process that holds one environment."""

import sys
import traceback
from itertools import islice
from typing import Any

from etude.envs.interface import SimulatorError, Step
from etude.envs.registry import environment_class
from etude.schema.errors import InputError, InvalidCode, PolicyFailure
from etude.schema.records import Json
from etude.utils.worker_loop import serve

_MOST_TASKS = 100_000


class _Handler:
    environment: Any = None

    def start(self, name: str, settings: Json, path: list[str]) -> None:
        sys.path[:] = path
        self.environment = environment_class(name)(**settings)

    def forward(self, method: str, *arguments: object) -> object:
        result = getattr(self.environment, method)(*arguments)
        if method in ("reset", "step") and not isinstance(result, Step):
            raise InvalidCode(
                f"the environment's {method}() returned {result!r:.60}. Return an etude.Step, "
                "or for Gymnasium's tuples use `environment: gym`."
            )
        return [*islice(result or (), _MOST_TASKS)] if method == "tasks" else result


def _explain(error: Exception) -> Exception:
    if isinstance(error, InputError):
        return error.reworded(str(error))
    if isinstance(error, PolicyFailure):
        return PolicyFailure(str(error))
    place = traceback.extract_tb(error.__traceback__)[-1]
    return SimulatorError(f"{type(error).__name__}: {error} ({place.name}, line {place.lineno})")


if __name__ == "__main__":
    serve(handler := _Handler(), _explain)
    if handler.environment is not None:
        handler.environment.close()
