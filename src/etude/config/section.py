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


class Section(ReferringModel):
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


Kind = TypeVar("Kind", bound=Section)


def validated(kind: type[Kind], values: Mapping[str, object], name: str) -> Kind:
    """For a mapping that the settings pass on unread, such as `task.options`."""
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
