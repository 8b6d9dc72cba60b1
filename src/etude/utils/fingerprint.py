"""Hashes the code that a module can reach, by reading its imports and running none of it."""

import ast
import importlib.util
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from etude.schema.identity import digest, file_digest

_LIBRARY = Path(__file__).parents[2]
# These watch a stage and cannot change its result.
_OBSERVERS = (
    "etude.tracking.mirror",
    "etude.utils.progress",
    "etude.collection.budget",
    "etude.pipeline.executors.dvc.script",
)
# `import etude` offers these, but no agent's behaviour depends on all the stages behind them.
_DRIVERS = ("etude.api.tune", "etude.api.dev", "etude.api.search")

# Parsing all of the library takes a second. It is formatted, so each import begins a line.
_IMPORT = re.compile(rb"\n *((?:from [\w.]+ )?import (?:\([^)]*\)|.*))")


class Fingerprints:
    """Follows imports, late ones too, through Etude, the agent's package and the project."""

    def __init__(self, root: Path, agent_modules: Iterable[str] = ()) -> None:
        self._root = root.resolve()
        self._agent_packages = {module.partition(".")[0] for module in agent_modules}
        self._read: dict[str, tuple[str, set[str]] | None] = {}
        self._folders_holding = cache(self._find_folders)

    def of(self, module: str) -> str:
        hashes = {}
        seen = {module}
        pending = [module]
        while pending:
            name = pending.pop()
            if name not in self._read:
                self._read[name] = self._read_module(name)
            if found := self._read[name]:
                hashes[name], imports = found
                pending += imports - seen - {*_OBSERVERS, *(_DRIVERS if name == "etude" else ())}
                seen |= imports
        return digest(hashes)

    def _read_module(self, name: str) -> tuple[str, set[str]] | None:
        parts = name.split(".")
        parent = {".".join(parts[:-1])} if parts[0] != "etude" else set()
        for folder in self._folders_holding(parts[0]):
            stem = os.path.join(folder, *parts)  # noqa: PTH118 (pathlib is slow here)
            for file, package in [(f"{stem}/__init__.py", parts), (f"{stem}.py", parts[:-1])]:
                if os.path.isfile(file):  # noqa: PTH113
                    imports = _imports(Path(file).read_bytes(), *package)
                    return file_digest(Path(file)), (imports | parent) - {""}
        return None

    def _find_folders(self, package: str) -> list[Path]:
        if package == "etude":
            return [_LIBRARY]
        try:
            spec = importlib.util.find_spec(package)
        except (ImportError, ValueError):
            return []
        places = spec and (spec.submodule_search_locations or spec.has_location * [spec.origin])
        folders = [Path(str(place)).resolve().parent for place in places or []]
        if package in self._agent_packages:
            return folders
        return [f for f in folders if f.is_relative_to(self._root) and f.name != "site-packages"]


@lru_cache(maxsize=2048)
def _imports(source: bytes, *package: str) -> set[str]:
    """The names that a module of `package` imports. Cached by content, so never stale."""
    if package[:1] == ("etude",):
        with suppress(SyntaxError):
            return _imported(ast.parse(b"\n".join(_IMPORT.findall(b"\n" + source))), package)
    try:
        return _imported(ast.parse(source), package)
    except SyntaxError:
        return set()


def _imported(tree: ast.AST, package: tuple[str, ...]) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            home = (*base, node.module) if node.module else base
            names |= {".".join(home), *(".".join([*home, a.name]) for a in node.names)}
    return names
