"""What every section of the settings is made of."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import ConfigDict, Field, ValidationError, model_validator

from etude.config.referring import ReferringModel
from etude.schema.errors import InvalidValue, MissingValue, UnknownName, suggest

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

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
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
    except ValidationError as error:
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    key = ".".join([name, *map(str, first["loc"][:1])])
    if first["type"] == "extra_forbidden":
        raise UnknownName(
            f"unknown key '{key}'. {suggest(str(first['loc'][0]), kind.model_fields)}"
        )
    if first["type"] == "missing":
        raise MissingValue(f"'{key}' is missing. Add it.")
    if first["type"] == "value_error":
        raise InvalidValue(f"{key}: {first['ctx']['error']}.")
    expected = first["msg"].removeprefix("Input ").removeprefix("String ")
    raise InvalidValue(f"{key} is {first['input']!r:.60}, but {expected}.")
