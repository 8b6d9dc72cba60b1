"""`etude init`: a new project with git, DVC and a sample agent. It adds all its files or none."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Self

import yaml

from etude.agents.word_problems import generate
from etude.config.defaults import DEFAULT
from etude.config.presets import bundled_project
from etude.schema.errors import Conflict, Inaccessible, NotInstalled, ProcessFailed, WouldOverwrite
from etude.schema.files import remove
from etude.schema.records import Json, Split

# A run would write into these, or take them for its own.
_RESERVED = (".dvc", "dvc.lock", "runs", "report", "history")
# DVC refuses to run if git ignores one of these.
_MUST_BE_TRACKED = ("dvc.yaml", "dvc.lock", ".dvc/config")

AGENT_FILE = "sample_agent.py"
TASKS_FILE = "sample_tasks.jsonl"

# In a preset, since params.yaml would also override a model that needs room to think.
_SAMPLE_PRESET = """\
# The sample agent's replies are short. A model's preset and params.yaml win over these limits.
collect: {max_tokens: 32}
evaluate: {max_tokens: 32}
"""
_SAMPLE_COMMENT = "# The preset `sample` limits replies to 32 tokens. Remove it for your agent.\n"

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
_COMMENT_COLUMN = 28  # in params.yaml


def run(folder: Path) -> None:
    root = Path(os.path.realpath(folder))
    files, ignored = new_files(), ignore_files()
    try:
        check_room(folder, [*_RESERVED, *files], ignored)
        if repository := _enclosing_repository(root):
            _check_tracking(repository, root)
        extended = [name for name in ignored if (root / name).exists()]
        with UndoableWriter() as writer:
            writer.make_folder(root)
            if repository is None:
                writer.expect(root / ".git")
                if (done := _git(root, "init", "--quiet")).returncode:
                    raise ProcessFailed(f"`git init` failed in {root}: {done.stderr.strip()}")
                _check_tracking(root, root)
            for name, text in files.items():
                writer.create(root / name, text)
            for name, text in ignored.items():
                writer.add_lines(root / name, text)
    except OSError as error:
        raise Inaccessible(
            f"{error.filename or folder} cannot be written: {error.strerror}. Nothing was changed."
        ) from None
    notes = [
        f"Made an Etude project in {root}.",
        f"Its agent is {AGENT_FILE}, its tasks are {TASKS_FILE}, and params.yaml names both.",
        *(f"Your {name} now has Etude's lines too." for name in extended),
        _first_commit(root, repository, [*files, *ignored]),
        _next_steps(folder),
    ]
    print("\n".join(filter(None, notes)))


def _first_commit(root: Path, repository: Path | None, names: list[str]) -> str | None:
    """Commits in a new repository only. If that is left to the user, it says how."""
    steps = ["git add .", 'git commit -m "Start an Etude project"']
    if not (is_known := _has_identity(root)):
        steps[:0] = ['git config user.name "Your Name"', "git config user.email you@example.com"]
    if repository:
        why = f"Nothing was committed to your repository, {repository}."
    elif not is_known:
        why = "Nothing was committed, since git does not know who you are."
    elif failure := _commit(root, names):
        why = f"git could not commit: {failure}"
    else:
        return None
    need = "`dvc repro` works without a commit. Before `dvc exp run`, run these in the project:"
    return f"\n{why}\n{need}\n{_indented(steps)}"


def _next_steps(folder: Path) -> str:
    steps = [
        *_activation(),
        *([] if folder == Path() else [f"cd {shlex.quote(str(folder))}"]),
        "etude dev    # shows the agent at work, and trains nothing",
        "dvc repro    # trains it, and writes report/index.html",
    ]
    has_engine = all(map(find_spec, ("torch", "transformers", "peft")))
    first = "Next" if has_engine else "Install Etude's `embedded` extra, which runs the model. Then"
    return f"\n{first}:\n{_indented(steps)}"


def _activation() -> list[str]:
    """The commands that make `python`, which dvc.yaml runs, the one that has Etude."""
    programs = Path(sysconfig.get_path("scripts"))
    found = shutil.which("python")
    # Only the folder is resolved, since an environment's Python is a link out of it.
    if found and Path(found).parent.resolve() == Path(sys.executable).parent.resolve():
        return []
    if (script := programs / "activate").exists():
        return [f"source {shlex.quote(str(script))}"]
    return [f'export PATH={shlex.quote(str(programs))}:"$PATH"']


def _indented(lines: list[str]) -> str:
    return "\n".join(f"  {line}" for line in lines)


def _enclosing_repository(folder: Path) -> Path | None:
    """The top of the repository that would track `folder`, which need not exist yet."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    found = _git(nearest, "rev-parse", "--show-toplevel")
    if found.returncode:
        if "not a git repository" in found.stderr:
            return None
        raise Inaccessible(f"git cannot work in {nearest}: {found.stderr.strip()}")
    top = Path(found.stdout.removesuffix("\n"))
    is_ignored = top != folder and _git(top, "check-ignore", f"{folder}/").returncode == 0
    return None if is_ignored else top


def _check_tracking(top: Path, folder: Path) -> None:
    for name in _MUST_BE_TRACKED:
        if _git(top, "check-ignore", str(folder / name)).returncode == 0:
            rule = _git(top, "check-ignore", "--verbose", str(folder / name)).stdout.split("\t")[0]
            raise Conflict(
                f"DVC needs git to track {name}, but {rule} ignores it. Add the line "
                f"!{Path(name).parts[0]} to {folder / '.gitignore'}."
            )


def _has_identity(folder: Path) -> bool:
    """Whether git knows the user. A guess from the host's name does not count, as in DVC."""
    return not any(
        _git(folder, "-c", "user.useConfigOnly=true", "var", f"GIT_{role}_IDENT").returncode
        for role in ("AUTHOR", "COMMITTER")
    )


def _commit(folder: Path, names: Iterable[str]) -> str | None:
    """Commits these files, and gives the reason if that fails."""
    for arguments in (("add", "--", *names), ("commit", "--message", "Start an Etude project")):
        if (done := _git(folder, *arguments)).returncode:
            return done.stderr.strip() or f"its status was {done.returncode}"
    return None


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["git", "-C", folder, *arguments],
            env=os.environ | {"LC_ALL": "C"},
            capture_output=True,
            text=True,
            errors="surrogateescape",
        )
    except FileNotFoundError:
        raise NotInstalled("DVC needs git, which is not on the PATH. Install it.") from None


def new_files() -> dict[str, str]:
    """Each file's text, by its path in the project."""
    source = bundled_project()
    copied = [path for pattern in _COPIED for path in sorted(source.glob(pattern))]
    return {
        **{path.relative_to(source).as_posix(): _read(path) for path in copied},
        **_DVC_FILES,
        "params.yaml": _for_the_sample(_read(source / "params.yaml")),
        "conf/task/sample.yaml": _SAMPLE_PRESET,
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
    reads = {"question": "text", "answer": "number"}
    sections: Json = {
        "task": {"preset": "sample", "agent": f"{AGENT_FILE}:solve", "reads": reads},
        "data": {"path": TASKS_FILE},
    }
    limit = f"  max_tokens: {DEFAULT}".ljust(_COMMENT_COLUMN) + "# 256\n"
    params = re.sub(r"(?m)^(?:collect|evaluate):.*\n(?: .*\n)*", rf"\g<0>{limit}", params)
    for key, section in sections.items():
        inline = yaml.safe_dump(section, default_flow_style=True, sort_keys=False, width=200)
        line = _SAMPLE_COMMENT * (key == "task") + f"{key}: {inline}"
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
