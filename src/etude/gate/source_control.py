"""Which commit a project is at."""

import subprocess
from pathlib import Path


def git_state(root: Path) -> tuple[str | None, bool]:
    """The commit, if there is one, and whether tracked files other than dvc.lock differ from it."""
    commit = _git(root, "rev-parse", "--verify", "--quiet", "HEAD")
    status = ("--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
    return commit or None, bool(commit and _git(root, *status, "--", ".", ":!dvc.lock"))


def _git(root: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return done.stdout.decode(errors="replace").strip()
