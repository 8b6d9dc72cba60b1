"""What every section of the settings is made of."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import Field

from etude.config.referring import ReferringModel
from etude.schema.errors import InputError, InvalidValue, MissingValue, UnknownName, suggest

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]

Value = TypeVar("Value")
# A setting for how the work gets done, and not for its result. Editing it reruns no stage, so that
# fixing a timeout in the ninth version does not redo the first eight.
Limit = Annotated[Value, "limit"]


class Section(ReferringModel):
    """A group of settings that is frozen, and refuses unknown keys."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, values: Any) -> Any:
        # YAML reads `yes` as true, which would otherwise pass as the number 1.
        for key, value in values.items() if isinstance(values, dict) else ():
            field = cls.model_fields.get(key)
            if isinstance(value, bool) and field and field.annotation not in (bool, bool | None):
                raise ValueError(f"'{key}' cannot be true or false (in YAML, yes, no, on or off)")
        return values

    def without_limits(self, *others: str) -> dict[str, Any]:
        """A dump of what results depend on, less the `others` of its keys."""
        return self.model_dump(exclude=_limits_in(self) | dict.fromkeys(others, True))


def _limits_in(value: object) -> dict[Any, Any]:
    if isinstance(value, Section):
        own = [key for key, field in type(value).model_fields.items() if "limit" in field.metadata]
        return _limits_in(vars(value)) | dict.fromkeys(own, True)
    parts = value.items() if isinstance(value, dict) else ()
    return {key: found for key, part in parts if (found := _limits_in(part))}


Kind = TypeVar("Kind", bound=Section)


def validated(kind: type[Kind], values: Mapping[str, object], name: str) -> Kind:
    """A mapping that the settings pass on unread, such as `task.options`, as a section."""
    try:
        return kind.model_validate(dict(values))
    except pydantic.ValidationError as error:
        problem = first_problem(error)
    key = ".".join([name, *map(str, problem["loc"][:1])])
    raise explained(problem, key, kind.model_fields, width=60)


def first_problem(error: pydantic.ValidationError) -> Any:
    # A misspelt key also makes the right one missing; the misspelling is the cause.
    return min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")


def explained(problem: Any, key: str, known: Iterable[str], width: int | None = None) -> InputError:
    """One of pydantic's problems as Etude's error. `known` are the keys of its section."""
    match problem["type"]:
        case "extra_forbidden":
            return UnknownName(f"unknown key '{key}'. {suggest(str(problem['loc'][-1]), known)}")
        case "missing":
            return MissingValue(f"'{key}' is missing. Add it.")
        case "value_error":
            return InvalidValue(f"{key or 'settings'}: {problem['ctx']['error']}.")
        case "model_type":
            return InvalidValue(f"{key} must be a mapping of settings, not {problem['input']!r}.")
    expected = problem["msg"].removeprefix("Input ").removeprefix("String ")
    return InvalidValue(f"{key} is {repr(problem['input'])[:width]}, but {expected}.")
