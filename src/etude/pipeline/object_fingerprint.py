"""Hashes a function or an object as it is in memory, since a notebook's code is in no file."""

import dataclasses
import re
from collections.abc import Iterator
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType

from etude.schema.identity import digest


@dataclasses.dataclass(frozen=True)
class Description:
    digest: str
    modules: set[str]  # those that it uses, whose files are hashed apart


def describe_object(given: object) -> Description:
    """Follows its own module's functions and classes, and the plain data that they refer to.

    Any other object, such as a client, counts by its type alone.
    """
    target = given.func if isinstance(given, partial) else given
    walk = _Walk({"__main__", getattr(target, "__module__", None) or type(target).__module__})
    return Description(digest(walk.of(given)), walk.modules)


class _Walk:
    def __init__(self, own_modules: set[str]) -> None:
        self._own = own_modules
        self._open: set[int] = set()
        self._functions: set[object] = set()
        self.modules: set[str] = set()

    def of(self, value: object) -> object:
        if isinstance(value, str | bytes | int | float | PurePath | Enum | re.Pattern | None):
            return repr(value)
        if id(value) in self._open:
            return "itself"
        self._open.add(id(value))
        try:
            return self._parts(value)
        finally:
            self._open.discard(id(value))

    def _parts(self, value: object) -> object:
        match value:
            case dict():
                return [[self.of(key), self.of(item)] for key, item in list(value.items())]
            case list() | tuple():
                return [self.of(item) for item in value]
            case set() | frozenset():
                return sorted(digest(self.of(item)) for item in value)
            case partial():
                return self.of([value.func, value.args, value.keywords])
            case MethodType():
                return self.of([value.__func__, value.__self__])
            case staticmethod() | classmethod():
                return self.of(value.__func__)
            case property():
                return self.of(value.fget)
            case ModuleType():
                self.modules.add(value.__name__)
                return value.__name__
            case CodeType():
                return [value.co_code.hex(), value.co_names, self.of(value.co_consts)]
            case FunctionType() | type():
                return self._definition(value)
        kind = type(value)
        is_followed = kind.__module__ in self._own or dataclasses.is_dataclass(value)
        return [self.of(kind), self.of(getattr(value, "__dict__", None)) if is_followed else None]

    def _definition(self, value: FunctionType | type) -> object:
        name = value.__qualname__
        if value.__module__ not in self._own:
            self.modules.add(value.__module__)
            return name
        if value in self._functions:
            return name
        self._functions.add(value)
        if isinstance(value, type):
            own = {k: v for k, v in vars(value).items() if k[:2] != "__" or callable(v)}
            return [name, self.of(value.__bases__), self.of(own)]
        used = {n: value.__globals__[n] for n in _names(value.__code__) if n in value.__globals__}
        cells = [_content(cell) for cell in value.__closure__ or ()]
        return self.of([value.__code__, value.__defaults__, value.__kwdefaults__, used, cells])


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _content(cell: object) -> object:
    try:
        return cell.cell_contents  # type: ignore[attr-defined]
    except ValueError:
        return None
