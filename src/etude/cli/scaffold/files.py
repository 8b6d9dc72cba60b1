"""The files of a new project, and how they are added: all or none, and over nothing."""

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

import yaml

from etude.agents.word_problems import generate
from etude.config.presets import bundled_project
from etude.schema.errors import WouldOverwrite
from etude.schema.files import remove
from etude.schema.records import Json, Split

AGENT_FILE = "sample_agent.py"
TASKS_FILE = "sample_tasks.jsonl"

_COPIED = (
    "dvc.yaml",
    "prefect.yaml",
    ".env.example",
    "conf/*/*.yaml",
    "stages/*.py",
    "flows/*.py",
    "hpc/*",
)
# What `dvc init` writes, with two settings. The checkout's own config may name a private remote.
_DVC_FILES = {
    ".dvc/config": "[core]\n    analytics = false\n    check_update = false\n",
    ".dvc/.gitignore": "/config.local\n/tmp\n/cache\n",
}
_DEVELOPMENT_ONLY = "\n# Only for work on Etude itself."
# Twenty of each wording.
_TASK_COUNTS: dict[Split, int] = {"train": 1600, "val": 400, "test": 400}
_NAMED_AT_MOST = 6


def new_files() -> dict[str, str]:
    """Each file's text, by its path in the project."""
    source = bundled_project()
    copied = [path for pattern in _COPIED for path in sorted(source.glob(pattern))]
    return {
        **{path.relative_to(source).as_posix(): _read(path) for path in copied},
        **_DVC_FILES,
        "params.yaml": _for_the_sample(_read(source / "params.yaml")),
        AGENT_FILE: _read(Path(__file__).with_name("sample") / AGENT_FILE),
        TASKS_FILE: _tasks(),
    }


def ignore_files() -> dict[str, str]:
    """The ignore files' lines, which join any that the folder has already."""
    return {
        name: _read(bundled_project() / name).partition(_DEVELOPMENT_ONLY)[0]
        for name in (".gitignore", ".dvcignore")
    }


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _for_the_sample(params: str) -> str:
    """Points params.yaml at the sample. It changes the text itself, to keep its comments."""
    present, short_replies = yaml.safe_load(params), {"max_tokens": 32}
    sections: Json = {
        "task": {"agent": f"{AGENT_FILE}:solve", "reads": {"question": "text", "answer": "number"}},
        "data": {"path": TASKS_FILE},
        **{key: present.get(key, {}) | short_replies for key in ("collect", "evaluate")},
    }
    for key, section in sections.items():
        line = (
            f"{key}: {yaml.safe_dump(section, default_flow_style=True, sort_keys=False, width=200)}"
        )
        old = re.search(rf"^{key}:.*\n(?: .*\n)*", params, re.MULTILINE)
        params = params.replace(old[0], line, 1) if old else line + params
    return params


def _tasks() -> str:
    made = (t for split, n in _TASK_COUNTS.items() for t in islice(generate(split, seed=0), n))
    distinct = {task["question"]: task for task in made}
    return "".join(json.dumps(task) + "\n" for task in distinct.values())


def check_room(folder: Path, new: Iterable[str], extended: Iterable[str]) -> None:
    """Refuses if anything has a `new` name, or anything but a plain file an `extended` one."""
    for path in (folder, *folder.parents):
        if _blocks_a_folder(path):
            raise WouldOverwrite(f"{path} is not a folder. Choose another place for the project.")
    taken = {name for name in extended if (folder / name).is_symlink() or (folder / name).is_dir()}
    for name in new:
        taken |= {name} if os.path.lexists(folder / name) else set()
        taken |= {str(above) for above in Path(name).parents if _blocks_a_folder(folder / above)}
    if names := sorted(taken, key=lambda name: ("/" in name, name)):
        rest = len(names) - _NAMED_AT_MOST
        raise WouldOverwrite(
            f"{folder} already has {', '.join(names[:_NAMED_AT_MOST])}"
            f"{f' and {rest} more' * (rest > 0)}, so nothing was written. Move "
            f"{'them' if names[1:] else 'it'} away, or name a new folder."
        )


def _blocks_a_folder(path: Path) -> bool:
    return os.path.lexists(path) and not path.is_dir()


class UndoableWriter:
    """Adds files to a folder, and takes them all back if its `with` block fails."""

    def __enter__(self) -> Self:
        self._undoings: list[Callable[[], None]] = []
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for undoing in reversed(self._undoings) if failure else []:
            with suppress(OSError):
                undoing()

    def make_folder(self, path: Path) -> None:
        if not path.is_dir():
            self.make_folder(path.parent)
            path.mkdir()
            self._undoings.append(path.rmdir)

    def expect(self, path: Path) -> None:
        """Answers for something that another program is about to make."""
        if not os.path.lexists(path):
            self._undoings.append(partial(remove, path))

    def create(self, path: Path, text: str) -> None:
        self.make_folder(path.parent)
        with path.open("x", encoding="utf-8") as file:
            self._undoings.append(path.unlink)
            file.write(text)

    def add_lines(self, path: Path, text: str) -> None:
        """Appends the lines that the file lacks."""
        if not path.exists():
            self.create(path, text)
            return
        before = path.read_bytes()
        missing = [line for line in text.encode().splitlines() if line not in before.splitlines()]
        if missing:
            with path.open("ab") as file:
                self._undoings.append(partial(os.truncate, path, len(before)))
                file.write(b"\n".join([b"", b"# Etude", *missing, b""]))
