"""Carries a checkpoint's files through Ray's object store, so that nodes need no shared disk."""

from functools import partial
from pathlib import Path
from typing import Any

from etude.schema.files import atomic

_PIECE_BYTES = 2**26

CheckpointRefs = dict[
    str, list[Any]
]  # by a file's path in the folder, Ray's references to its pieces


def pack(folder: Path, *parts: str) -> CheckpointRefs:
    """The whole folder, or only these of its files and folders."""
    import ray

    refs = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        if not parts or path.relative_to(folder).parts[0] in parts:
            with path.open("rb") as file:
                pieces = iter(partial(file.read, _PIECE_BYTES), b"")
                refs[path.relative_to(folder).as_posix()] = [*map(ray.put, pieces)]
    return refs


def unpack(refs: CheckpointRefs, folder: Path) -> Path:
    import ray

    with atomic(folder) as unfinished:
        unfinished.mkdir()
        for name, pieces in refs.items():
            (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
            with (unfinished / name).open("wb") as file:
                file.writelines(map(ray.get, pieces))
    return folder
