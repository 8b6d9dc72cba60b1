"""`etude init`: a new project, with git, DVC and a sample agent."""

import os
import shlex
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from etude.cli.scaffold import git
from etude.cli.scaffold.contents import AGENT_FILE, TASKS_FILE, ignore_files, new_files
from etude.cli.scaffold.writing import all_or_nothing, check_room
from etude.schema.errors import Inaccessible

# A run would write into these, or take them for its own.
_RESERVED = (".dvc", "dvc.lock", "runs", "report", "history")


def run(folder: Path) -> None:
    root = Path(os.path.realpath(folder))
    files, ignored = new_files(), ignore_files()
    try:
        check_room(folder, [*_RESERVED, *files], ignored)
        if repository := git.enclosing_repository(root):
            git.check_tracking(repository, root)
        extended = [name for name in ignored if (root / name).exists()]
        with all_or_nothing() as writer:
            writer.make_folder(root)
            if repository is None:
                writer.expect(root / ".git")
                git.create_repository(root)
                git.check_tracking(root, root)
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
        _commit(root, repository, [*files, *ignored]),
        _next_steps(folder),
    ]
    print("\n".join(filter(None, notes)))


def _commit(root: Path, repository: Path | None, names: list[str]) -> str | None:
    """Commits in a new repository only. If that is left to the user, it says how."""
    steps = ["git add .", 'git commit -m "Start an Etude project"']
    if not (has_identity := git.has_identity(root)):
        steps[:0] = ['git config user.name "Your Name"', "git config user.email you@example.com"]
    if repository:
        why = f"Nothing was committed to your repository, {repository}."
    elif not has_identity:
        why = "Nothing was committed, since git does not know who you are."
    elif failure := git.commit(root, names):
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
    """dvc.yaml runs `python`, which must be the one that has Etude."""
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
