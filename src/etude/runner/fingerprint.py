"""Identifies an agent's code where imports cannot: an object in memory, or a shell command."""

import ast
import dataclasses
import dis
import hashlib
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from string import Template
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from etude.config.secrets import Redactor
from etude.runner.agent.command import SCRIPTS, CommandAgent
from etude.schema.identity import digest

_ARRAYS = ("numpy.ndarray", "torch.Tensor", "pandas.", "polars.", "pyarrow.", "scipy.sparse.")
_DATASETS = ("datasets.arrow_dataset.", "datasets.table.")
_NUMBERS = ("builtins.complex", "decimal.", "fractions.", "numpy.dtype", "numpy.generic")
_CONTAINERS = ("array.array", "collections.ChainMap", "collections.User", "collections.deque")
_OTHER_VALUES = ("builtins.range", "builtins.slice", "datetime.", "types.SimpleNamespace", "uuid.")
_DATA = (*_ARRAYS, *_DATASETS, *_NUMBERS, *_CONTAINERS, *_OTHER_VALUES)
_WORD = re.compile(r"[\w-]+")
_JAVASCRIPT = (".js", ".mjs", ".cjs", ".jsx", ".ts", ".mts", ".cts", ".tsx")
_IMPORT = re.compile(r"""\b(?:from|import|require)[\s(]*["'`]([^"'`\n]+)""")
_SOURCES = {*SCRIPTS, *_JAVASCRIPT, ".bash", ".rs", ".java", ".pl", ".lua", ".R", ".jl"}
_MANIFESTS = ("package.json", "Makefile", "pyproject.toml")
# What is run or imported with no mention of its name: always, and by these programs.
_UNSPOKEN = {"src", "index", "__init__", "__main__"}
_IMPLIED = {
    **{name: {"package"} for name in ("npm", "pnpm", "yarn", "bun")},
    **{name: {"pyproject"} for name in ("uv", "poetry", "pdm")},
    "make": {"Makefile"},
    "cargo": {"main", "lib", "mod"},
}
# Installed, or built by the command itself.
_GENERATED = ("node_modules", "venv", "dist", "build", "target")
_LONGEST_READ = 2**20


@dataclasses.dataclass(frozen=True)
class ObjectFingerprint:
    """An object's hash, and the modules whose files also count."""

    digest: str
    home: str  # the module that defines it
    modules: set[str]  # those that it uses, whose files are hashed apart


def fingerprint_object(given: object) -> ObjectFingerprint:
    """Hashes a function or an object as it is in memory, since a notebook's code is in no file.

    It follows its own module's functions and classes, and the data that they refer to. An object
    of a library counts by its type alone, unless it is data, or holds an array or a function.
    """
    target = given.func if isinstance(given, partial) else given
    home = getattr(target, "__module__", None) or type(target).__module__
    walk = _ObjectWalker({"__main__", home})
    return ObjectFingerprint(digest(walk.of(given)), home, walk.modules - {"__main__"})


class _ObjectWalker:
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
        if _is_of(value, *_DATA):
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
        return [v for v in state.values() if isinstance(v, FunctionType) or _is_of(v, *_ARRAYS)]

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
            own |= {k: (f.default, f.description, _hints(f.annotation)) for k, f in fields.items()}
            return [name, self.of([value.__doc__, value.__bases__, own])]
        used, source, last = {}, "", None
        for step in _instructions(value.__code__):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in value.__globals__:
                used[step.argval] = value.__globals__[step.argval]
            elif step.opname == "IMPORT_NAME":
                self.modules.add(source := step.argval)
            elif step.opname == "IMPORT_FROM":
                self.modules.add(f"{source}.{step.argval}")
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and last in _names_of_etude(used):
                self.modules.add(f"etude.{step.argval}")
            last = step.argval
        defaults = [value.__defaults__, value.__kwdefaults__]
        return self.of([value.__code__, defaults, used, _cells(value)])


def _hints(annotation: object) -> object:
    """Gives the types and the literal values in an annotation, which a model's schema shows."""
    return [get_origin(annotation) or annotation, [*map(_hints, get_args(annotation))]]


def _names_of_etude(used: dict[str, object]) -> list[str]:
    return ["etude", *(name for name, value in used.items() if value is sys.modules["etude"])]


def _is_of(value: object, *kinds: str) -> bool:
    """Tests the type by name, since most of these libraries are slow to import or absent."""
    return any(f"{k.__module__}.{k.__name__}".startswith(kinds) for k in type(value).__mro__)


def _content(value: Any) -> object:
    """Gives what pickle would save of it."""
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
        with suppress(ValueError):
            contents.append(cell.cell_contents)
    return contents


def command_code(command: CommandAgent) -> list[Path]:
    """Finds the source files that a command reaches, by reading them and running none.

    A file counts once every word of its path has been named, by the command or by a file that
    counts. That needs no language's rules of lookup, and leaves out other scripts and data.
    """
    words = _UNSPOKEN | _shell_words(command.line)
    files, read = command.files(), 0
    while True:
        words = words.union(*map(_words_in, files[read:]))
        read = len(files)
        if not (new := set(_named(command.folder, words)).difference(files)):
            return files
        files += sorted(new)


def _named(folder: Path, words: set[str]) -> Iterator[Path]:
    for path in folder.glob("[!.]*"):
        # Go compiles all the files of a folder.
        is_compiled = path.suffix == ".go" and "go" in words
        is_named = is_compiled or words.issuperset(_WORD.findall(path.stem))
        if is_named and path.is_dir():
            if path.name not in _GENERATED and not path.is_symlink():
                yield from _named(path, words)
        elif is_named and path.is_file() and (path.suffix in _SOURCES or path.name in _MANIFESTS):
            yield path


def _words_in(path: Path) -> set[str]:
    """Gives a file's words. Only imports count in Python and JavaScript, which may write code."""
    with path.open("rb") as file:
        content = file.read(_LONGEST_READ)
    if path.suffix == ".py":
        with suppress(SyntaxError, ValueError):
            nodes = ast.walk(ast.parse(content))
            imports = [n for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
            return set(_WORD.findall(" ".join(map(ast.unparse, imports))))
    text = content.decode(errors="replace")
    if path.suffix in _JAVASCRIPT:
        return set(_WORD.findall(" ".join(_IMPORT.findall(text))))
    return _shell_words(text)


def _shell_words(text: str) -> set[str]:
    words = set(_WORD.findall(text))
    return words.union(*(_IMPLIED.get(word, ()) for word in words))
