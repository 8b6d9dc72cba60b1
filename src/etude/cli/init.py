"""`etude init`: a new project, with git, DVC and a sample agent."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from etude.cli.scaffold.files import (
    AGENT_FILE,
    TASKS_FILE,
    UndoableWriter,
    check_room,
    ignore_files,
    new_files,
)
from etude.schema.errors import Conflict, Inaccessible, NotInstalled, ProcessFailed

# A run would write into these, or take them for its own.
_RESERVED = (".dvc", "dvc.lock", "runs", "report", "history")
# DVC refuses to run if git ignores one of these.
_MUST_BE_TRACKED = ("dvc.yaml", "dvc.lock", ".dvc/config")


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
                _create_repository(root)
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
    lacks_engine = not all(map(find_spec, ("torch", "transformers", "peft")))
    first = (
        "Install Etude's `embedded` extra, which runs the model. Then" if lacks_engine else "Next"
    )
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


def _create_repository(folder: Path) -> None:
    if (done := _git(folder, "init", "--quiet")).returncode:
        raise ProcessFailed(f"`git init` failed in {folder}: {done.stderr.strip()}")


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
