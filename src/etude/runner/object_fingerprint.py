"""Hashes a function or an object as it is in memory, since a notebook's code is in no file."""

import contextlib
import dataclasses
import dis
import hashlib
import re
import sys
from collections.abc import Iterator
from enum import Enum
from functools import partial
from pathlib import PurePath
from string import Template
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel

from etude.config.secrets import Redactor
from etude.schema.identity import digest

_ARRAYS = ("numpy.ndarray", "torch.Tensor", "pandas.", "polars.", "pyarrow.", "scipy.sparse.")
_VALUES = (
    "array.array",
    "builtins.complex",
    "builtins.range",
    "builtins.slice",
    "collections.ChainMap",
    "collections.User",
    "collections.deque",
    "datasets.arrow_dataset.",
    "datasets.table.",
    "datetime.",
    "decimal.",
    "fractions.",
    "numpy.dtype",
    "numpy.generic",
    "types.SimpleNamespace",
    "uuid.",
)


@dataclasses.dataclass(frozen=True)
class Description:
    digest: str
    home: str  # the module that defines it
    modules: set[str]  # those that it uses, whose files are hashed apart


def describe_object(given: object) -> Description:
    """Follows its own module's functions and classes, and the data that they refer to.

    An object of a library counts by its type alone, unless it is data, or holds an array or a
    function.
    """
    target = given.func if isinstance(given, partial) else given
    home = getattr(target, "__module__", None) or type(target).__module__
    walk = _Walk({"__main__", home})
    return Description(digest(walk.of(given)), home, walk.modules - {"__main__"})


class _Walk:
    def __init__(self, own_modules: set[str]) -> None:
        self._own = own_modules
        self._open: set[int] = set()
        self._definitions: set[object] = set()
        self._redact = Redactor()
        self.modules: set[str] = set()

    def of(self, value: object) -> object:
        if isinstance(value, bytes | bytearray | memoryview):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, str | int | float | PurePath | Enum | re.Pattern | None):
            # A new key is no new agent.
            return self._redact(repr(value))
        if id(value) in self._open:
            return "itself"
        self._open.add(id(value))
        try:
            return self._parts(value)
        finally:
            self._open.discard(id(value))

    def _parts(self, value: object) -> object:
        match value:
            case dict() | MappingProxyType():
                return [[self.of(key), self.of(item)] for key, item in list(value.items())]
            case list() | tuple():
                return [self.of(item) for item in value]
            case set() | frozenset():
                return sorted(digest(self.of(item)) for item in value)
            case partial():
                return self.of([value.func, value.args, value.keywords])
            case MethodType():
                return self.of([value.__func__, value.__self__])
            case property():
                return self.of(value.fget)
            case ModuleType():
                self.modules.add(value.__name__)
                return value.__name__
            case CodeType():
                return [value.co_code.hex(), value.co_names, self.of(value.co_consts)]
            case FunctionType() | type():
                return self._definition(value)
        return [self.of(type(value)), self.of(self._state(value))]

    def _state(self, value: Any) -> object:
        if isinstance(value, staticmethod | classmethod):
            return value.__func__
        if _is_data(value):
            return _content(value)
        state = getattr(value, "__dict__", {})
        if dataclasses.is_dataclass(value):
            return [getattr(value, f.name, None) for f in dataclasses.fields(value) if f.repr]
        if isinstance(value, BaseModel):
            return [state.get(name) for name in type(value).model_fields]
        if type(value).__module__ in self._own or isinstance(value, Template):
            slots = getattr(value, "__slots__", ())
            return [state, [getattr(value, name, None) for name in slots if name[:2] != "__"]]
        if _is_of(value, "torch.nn.modules.module.Module"):
            return value.state_dict()
        return [
            item for item in state.values() if isinstance(item, FunctionType) or _is_array(item)
        ]

    def _definition(self, value: FunctionType | type) -> object:
        name = value.__qualname__
        if value in self._definitions:
            return name
        self._definitions.add(value)
        if value.__module__ not in self._own:
            self.modules.add(value.__module__)
            # A library's closure may be all that holds the user's tool.
            held = _cells(value) if isinstance(value, FunctionType) else []
            return [name, self.of([item for item in held if isinstance(item, FunctionType)])]
        if isinstance(value, type):
            own = {k: v for k, v in vars(value).items() if k[:2] != "__" or callable(v)}
            fields = value.model_fields if issubclass(value, BaseModel) else {}
            own |= {key: (field.default, field.description) for key, field in fields.items()}
            return [name, self.of([value.__doc__, value.__bases__, own])]
        used, source = {}, ""
        for step in _instructions(value.__code__):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in value.__globals__:
                used[step.argval] = value.__globals__[step.argval]
            elif step.opname == "IMPORT_NAME":
                self.modules.add(source := step.argval)
            elif step.opname == "IMPORT_FROM":
                self.modules.add(f"{source}.{step.argval}")
        defaults = [value.__defaults__, value.__kwdefaults__]
        return self.of([value.__code__, defaults, used, _cells(value)])


def _is_of(value: object, *kinds: str) -> bool:
    """By name, since most of these libraries are slow to import or not installed."""
    return any(f"{k.__module__}.{k.__name__}".startswith(kinds) for k in type(value).__mro__)


def _is_array(value: object) -> bool:
    return _is_of(value, *_ARRAYS)


def _is_data(value: object) -> bool:
    return _is_of(value, *_ARRAYS, *_VALUES)


def _content(value: Any) -> object:
    """What pickle would save of it."""
    if _is_of(value, "torch.Tensor"):
        # Its pickle holds an address.
        flat = value.detach().cpu().to_dense().flatten().contiguous()
        return [str(value.dtype), list(value.shape), flat.view(sys.modules["torch"].uint8).numpy()]
    if _is_of(value, "numpy.ndarray"):
        values = value.tolist() if value.dtype.hasobject else value.tobytes()
        return [str(value.dtype), value.shape, values]
    try:
        parts = value.__reduce_ex__(4)
    except TypeError:
        return None  # such as a reader of an open file
    return [list(part) if isinstance(part, Iterator) else part for part in parts[1:]]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _cells(function: FunctionType) -> list[object]:
    contents = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            contents.append(cell.cell_contents)
    return contents
