"""Finds the source files that a command reaches, by reading them and running none.

A file counts once every word of its path has been named, by the command or by a file that counts.
That needs no language's rules of lookup, and leaves out the project's other scripts and its data.
"""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from etude.runner.agent.command import SCRIPTS, Command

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


def command_code(command: Command) -> list[Path]:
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
        is_named = words.issuperset(_WORD.findall(path.stem)) or (
            path.suffix == ".go" and "go" in words
        )
        if is_named and path.is_dir():
            if path.name not in _GENERATED and not path.is_symlink():
                yield from _named(path, words)
        elif is_named and path.is_file() and (path.suffix in _SOURCES or path.name in _MANIFESTS):
            yield path


def _words_in(path: Path) -> set[str]:
    """Of Python and JavaScript only the imports, since an agent may name code that it writes."""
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
