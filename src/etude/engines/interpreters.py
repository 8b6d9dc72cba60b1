"""Finds the Python that has verl or vLLM, whose pins fit in no one environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from etude.config.environment import home
from etude.schema.errors import NotFound, NotInstalled

_SETTINGS = {"verl": "trainer.python", "vllm": "sampler.python"}
_LOCATE = "import importlib.util, sys; print(importlib.util.find_spec(sys.argv[1]).origin)"


def interpreter(package: str, setting: str | None, root: Path) -> Path:
    """The one that is named, or else the one that `make` built, or else this one."""
    if setting is None:
        built = home(root) / f".venv-{package}" / "bin" / "python"
        return built if built.exists() else Path(sys.executable)
    # Never resolved: an environment's Python is a link out of it.
    path = home(root) / Path(setting).expanduser() if "/" in setting else shutil.which(setting)
    if not path or not (os.access(path, os.X_OK) and Path(path).is_file()):
        raise NotFound(f"{_SETTINGS[package]} is {setting}, which is no program. Fix the path.")
    return Path(path)


def package_folder(package: str, python: Path) -> Path:
    """Where the package is installed, found without importing it."""
    found = subprocess.run([python, "-P", "-c", _LOCATE, package], capture_output=True, text=True)
    if found.returncode or not (origin := Path(found.stdout.strip())).is_file():
        raise NotInstalled(
            f"{python} does not have {package}. Set {_SETTINGS[package]} to a Python that has it; "
            f"in Etude's repository, `make env-{package}` makes one."
        )
    return origin.parent
