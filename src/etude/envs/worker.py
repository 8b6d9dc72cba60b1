"""A simulator's process. It answers calls on its standard streams until they close."""

import os
import pickle
import sys
import traceback
from itertools import islice
from typing import Any

from etude.envs.catalogue import environment_class
from etude.envs.interface import Step
from etude.schema.errors import InputError, InvalidCode, PolicyFailure

_MOST_TASKS = 100_000


def main() -> None:
    # Simulators print, and some read, so they get neither stream.
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    environment: Any = None
    while calls.peek(1):
        method, arguments = pickle.load(calls)
        try:
            result = None
            if method == "start":
                name, settings, sys.path[:] = arguments
                environment = environment_class(name)(**settings)
            else:
                result = getattr(environment, method)(*arguments)
            if method in ("reset", "step") and not isinstance(result, Step):
                raise InvalidCode(
                    f"the environment's {method}() returned {result!r:.60}. Return an etude.Step, "
                    "or for Gymnasium's tuples use `environment: gym`."
                )
            answer = pickle.dumps(
                ("done", [*islice(result or (), _MOST_TASKS)] if method == "tasks" else result)
            )
        except InputError as error:
            answer = pickle.dumps((error.code, str(error)))
        except PolicyFailure as error:
            answer = pickle.dumps(("policy", str(error)))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            text = f"{type(error).__name__}: {error} ({place.name}, line {place.lineno})"
            answer = pickle.dumps(("failure", text))
        answers.write(answer)
        answers.flush()
    if environment is not None:
        environment.close()


if __name__ == "__main__":
    main()
