"""The base class of every section of the settings, and the errors of its validation."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar, cast

import pydantic
from pydantic import Field, ModelWrapValidatorHandler
from pydantic_core import PydanticSerializationError

from etude.config.layers import Key
from etude.schema import errors
from etude.schema.variables import FROM_ENVIRONMENT, fingerprint, resolve

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]

Value = TypeVar("Value")
# A setting for how the work gets done, and not for its result. Editing it reruns no stage, so that
# fixing a timeout in the ninth version does not redo the first eight.
Limit = Annotated[Value, "limit"]


class EnvReferenceError(errors.Unsupported):
    """A setting takes from the environment in a way that no reference can stand for."""

    def __init__(self, key: Key) -> None:
        super().__init__(
            f"{'.'.join(key)} takes from the environment in a way that cannot be saved as a "
            'reference. Give each setting its own "${oc.env:NAME}".'
        )
        self.key = key


@dataclass(frozen=True)
class _Origins:
    """Where a section's values came from, which has no part in its equality."""

    references: dict[Key, str] = field(default_factory=dict, compare=False)
    unread: dict[str, str] = field(default_factory=dict, compare=False)  # why, by setting


class EnvAwareModel(pydantic.BaseModel):
    """A model whose dumps hold references to variables, listed under `from_environment`.

    Each has a fingerprint there, so the dump changes when a value does. Validating a dump reads
    the variables again. If one is unset, only the use of its setting fails.
    """

    _origins: _Origins = pydantic.PrivateAttr(default_factory=_Origins)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # The last validator runs first, and a section's own must not meet an unread setting.
        last = pydantic.model_validator(mode="wrap")(vars(EnvAwareModel)["_read_references"])
        setattr(cls, f"_read_references_of_{cls.__name__}", last)

    def referring_to(self, references: Mapping[Key, str]) -> Self:
        """Notes where values came from, each in the innermost section that holds it."""
        for key, reference in references.items():
            value: Any = self
            for at, name in enumerate(key):
                if isinstance(value, EnvAwareModel):
                    owner, below = value, key[at:]
                    value = getattr(value, name, None)
                else:
                    value = value.get(name) if isinstance(value, dict) else None
            parts = value.values() if isinstance(value, dict) else [value]
            if any(isinstance(part, EnvAwareModel) for part in parts):
                raise EnvReferenceError(key)
            # A section may take null for a key that was left out.
            if below[0] in owner.model_fields_set:
                owner._origins = _Origins(owner._origins.references | {below: reference})
        return self

    def reference(self, *key: str) -> str | None:
        return self._origins.references.get(key)

    def by_value(self) -> Self:
        """A copy whose own settings no longer follow the environment."""
        names = {key[0] for key in self._origins.references}
        return self.model_copy(update={name: getattr(self, name) for name in names})

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copy, changed = super().model_copy(update=update, deep=deep), update or {}
        copy._origins = _Origins(
            {key: text for key, text in self._origins.references.items() if key[0] not in changed},
            {name: why for name, why in self._origins.unread.items() if name not in changed},
        )
        return copy

    @pydantic.model_serializer(mode="wrap")
    def dump_with_references(self, dump: pydantic.SerializerFunctionWrapHandler) -> Any:
        """The dump. A subclass's own serializer takes this one's place, and so must call it."""
        values, listed = dump(self), []

        def refer(key: Key, reference: str, value: object) -> str:
            listed.append({"key": list(key), "fingerprint": fingerprint(reference, value)})
            return reference

        for key, reference in sorted(self._origins.references.items()):
            if key[0] in self._origins.unread:
                # Or a later reader would take the setting's default for it.
                raise errors.MissingValue(self._origins.unread[key[0]])
            values = _changed(values, key, partial(refer, key, reference))
        return values | {FROM_ENVIRONMENT: listed} if listed else values

    @classmethod
    def _read_references(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not (isinstance(values, dict) and FROM_ENVIRONMENT in values):
            return validate(values)
        values, references, unread = dict(values), dict[Key, str](), dict[str, str]()

        def read(key: Key, reference: str) -> Any:
            references[key] = reference
            try:
                return resolve(reference)
            except errors.InputError as error:
                unread[key[0]] = f"{'.'.join(key)} is {reference}, but {error}"

        for key in [tuple(entry["key"]) for entry in values.pop(FROM_ENVIRONMENT)]:
            values = _changed(values, key, partial(read, key))
        try:
            section = cls._without(values, unread) if unread else validate(values)
        except pydantic.ValidationError:
            problem = f"{' or '.join(references.values())} holds a value that does not fit"
            unread = {name: f"{problem} its setting. Fix it." for name, *_ in references}
            section = cls._without(values, unread)
        section._origins = _Origins(references, unread)
        return section

    @classmethod
    def class_for(cls, values: Mapping[str, Any]) -> type[Self]:
        """The class that holds these values, which may be a subclass."""
        return cls

    @classmethod
    def _without(cls, values: dict[str, Any], unread: Mapping[str, str]) -> Self:
        """A section that lacks its unread settings. The rest were checked before saving."""
        kind = cls.class_for(values)
        checked = {
            name: pydantic.TypeAdapter[Any](known.annotation or Any).validate_python(values[name])
            for name, known in kind.model_fields.items()
            if name in values and name not in unread
        }
        section = cast(Self, kind.model_construct(**checked))
        for name in unread:
            vars(section).pop(name, None)
        return section

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and name in self._origins.unread:
                raise errors.MissingValue(self._origins.unread[name])
            return super().__getattr__(name)

        def model_dump(self, **options: Any) -> dict[str, Any]:
            try:
                return super().model_dump(**options)
            except PydanticSerializationError:
                # pydantic has wrapped the serializer's error.
                for problem in _unread_in(self):
                    raise errors.MissingValue(problem) from None
                raise


def _unread_in(value: object) -> Iterator[str]:
    if isinstance(value, EnvAwareModel):
        yield from value._origins.unread.values()
        value = vars(value)
    for part in value.values() if isinstance(value, dict) else value if type(value) is list else ():
        yield from _unread_in(part)


def _changed(values: Any, key: Key, change: Callable[[Any], Any]) -> Any:
    """A copy with the value at `key` changed, unless the dump has left it out."""
    if not key:
        return change(values)
    inner = partial(_changed, key=key[1:], change=change)
    if isinstance(values, dict):
        return {name: inner(v) if str(name) == key[0] else v for name, v in values.items()}
    return [inner(v) if str(at) == key[0] else v for at, v in enumerate(values)]


class Section(EnvAwareModel):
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


def explained(
    problem: Any, key: str, known: Iterable[str], width: int | None = None
) -> errors.InputError:
    """One of pydantic's problems as Etude's error. `known` are the keys of its section."""
    kind, given = problem["type"], repr(problem["input"])[:width]
    if kind == "extra_forbidden":
        hint = errors.suggest(str(problem["loc"][-1]), known)
        return errors.UnknownName(f"unknown key '{key}'. {hint}")
    if kind == "missing":
        return errors.MissingValue(f"'{key}' is missing. Add it.")
    if kind == "value_error":
        return errors.InvalidValue(f"{key or 'settings'}: {problem['ctx']['error']}.")
    if kind == "model_type":
        return errors.InvalidValue(f"{key} must be a mapping of settings, not {given}.")
    expected = problem["msg"].removeprefix("Input ").removeprefix("String ")
    return errors.InvalidValue(f"{key} is {given}, but {expected}.")
