"""The SQL agent's `task.options`."""

from typing import Annotated, Any

from pydantic import Field, ValidationError

from etude.agents.sql.sandbox import Limits
from etude.config.section import Count
from etude.schema.errors import InputError, suggest


class Options(Limits):
    databases: Annotated[str, Field(min_length=1)]
    max_rewrites: Annotated[int, Field(ge=0)] = 1
    shown_rows: Annotated[int, Field(ge=0)] = 3
    workers: Count = 2


def read_options(given: dict[str, Any]) -> Options:
    for name in given:
        if name not in Options.model_fields:
            mend = suggest(name, Options.model_fields)
            raise InputError(f"unknown key 'task.options.{name}'. {mend}")
    try:
        return Options.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(["task.options", *map(str, problem["loc"])])
        if problem["type"] == "missing":
            raise InputError(f"'{key}' is missing. Add it.") from None
        if problem["type"] == "value_error":
            raise InputError(f"{key}: {problem['ctx']['error']}.") from None
        expected = problem["msg"].removeprefix("Input ").removeprefix("String ")
        raise InputError(f"{key} is {problem['input']!r:.60}, but {expected}.") from None
