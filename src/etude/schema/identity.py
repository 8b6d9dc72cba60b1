"""Content ids and seeds that are the same in every process and on every machine."""

import hashlib
import json
from pathlib import Path


def digest(*values: object) -> str:
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def derive_seed(*values: object) -> int:
    """A seed that fits a signed 64-bit column."""
    return int(digest(*values), 16) >> 1


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def path_digest(path: Path) -> str:
    """The content id of a file, or of a folder without its hidden files and bytecode."""
    if path.is_file():
        return file_digest(path)
    files = {}
    for file in path.rglob("*"):
        relative = file.relative_to(path)
        ignored = any(part.startswith(".") or part == "__pycache__" for part in relative.parts)
        if file.is_file() and not ignored:
            files[relative.as_posix()] = file_digest(file)
    return digest(files)
