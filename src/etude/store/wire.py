"""The store's operations as JSON. Their annotations are the protocol, on both sides."""

import inspect
import json
from collections.abc import Callable
from dataclasses import is_dataclass, replace
from functools import cache, wraps
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, create_model

from etude.config.secrets import concealed
from etude.schema.errors import InvalidValue
from etude.schema.records import Call, Span
from etude.schema.resources import PromptTemplate, saved_form
from etude.store.interface import OPERATIONS, Store
from etude.store.types import Outcome

Kind = TypeVar("Kind", bound=type[Store])

PREFIX = "/store"

_PROBLEMS_SHOWN = 2
_CALL_TEXTS = ("messages", "tools", "response", "tips", "state_key", "response_format")


class Operation:
    """The validators of one operation's arguments and result."""

    def __init__(self, name: str) -> None:
        signature = inspect.signature(getattr(Store, name))
        _, *parameters = signature.parameters.values()
        fields: dict[str, Any] = {
            p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters
        }
        self.signature = signature.replace(parameters=parameters)
        strict = ConfigDict(extra="forbid")
        self.arguments: type[BaseModel] = create_model(name, __config__=strict, **fields)
        self.result: TypeAdapter[Any] = TypeAdapter(signature.return_annotation)

    def bind(self, positional: tuple[object, ...], named: dict[str, object]) -> dict[str, Any]:
        names = self.signature.parameters
        if named or len(positional) != len(names):
            return self.parse(self.signature.bind(*positional, **named).arguments)
        # The calls that every rollout makes come this way, since `bind` is slow.
        return self.parse(dict(zip(names, positional, strict=True)))

    def parse(self, given: object) -> dict[str, Any]:
        """Arguments by name, from JSON's types or from Python's own."""
        try:
            return vars(self.arguments.model_validate(given))
        except ValidationError as error:
            # Without the values, one of which may be a key.
            shown = error.errors()[:_PROBLEMS_SHOWN]
            problems = [f"{'.'.join(map(str, p['loc'])) or 'arguments'}: {p['msg']}" for p in shown]
            raise InvalidValue("; ".join(problems) + ".") from None


operation = cache(Operation)


def checked(name: str, perform: Callable[..., Any]) -> Callable[..., Any]:
    """The operation as a method, which hands `perform` its arguments parsed and by name."""

    @wraps(getattr(Store, name), updated=())
    def method(self: Store, *positional: object, **named: object) -> Any:
        arguments = operation(name).bind(positional, named)
        return perform(self, **{key: _redacted(value) for key, value in arguments.items()})

    return method


def _redacted(value: Any) -> Any:
    """Masks variables' values, before they leave the one process that knows which were read."""
    match value:
        case [Call() | Span(), *_]:
            return [*map(_redacted, value)]
        case Call():
            # A word such as a language's name is likelier to be there by chance.
            texts = {name: getattr(value, name) for name in _CALL_TEXTS}
            return replace(value, **concealed(texts, words=False))
        case Span():
            name = concealed(value.name, words=False)
            return replace(value, name=name, attributes=concealed(value.attributes))
        case Outcome() if value.error or value.metrics:
            return replace(value, error=concealed(value.error), metrics=concealed(value.metrics))
    return value


def with_checks(kind: Kind) -> Kind:
    """Makes a store in this process take and refuse just what a server does."""
    for name in OPERATIONS:
        setattr(kind, name, checked(name, getattr(kind, name)))
    return kind


def to_text(value: object) -> str:
    """Encodes as JSON. Unlike pydantic, `json` passes infinity and half characters on unchanged."""
    try:
        return _encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValue(f"the store takes only what JSON can hold: {error}.") from None


def _fields(value: object) -> object:
    if not is_dataclass(value):
        raise TypeError(f"it was given a {type(value).__name__}")
    return saved_form(value) if isinstance(value, PromptTemplate) else vars(value)


_encode = json.JSONEncoder(separators=(",", ":"), default=_fields).encode
