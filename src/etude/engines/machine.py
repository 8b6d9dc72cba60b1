"""What this machine has for the engines: its GPUs, and the Pythons that have verl or vLLM."""

import os
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

from etude.config.environment import home
from etude.schema.errors import NotFound, NotInstalled

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"  # the network interface
_SETTINGS = {"verl": "trainer.python", "vllm": "sampler.python"}
_LOCATE = "import importlib.util, sys; print(importlib.util.find_spec(sys.argv[1]).origin)"


def visible_gpus() -> list[str]:
    """The visible GPUs, as CUDA_VISIBLE_DEVICES names them."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA ignores all that follows an entry such as -1.
        names = (name.strip() for name in listed.split(","))
        return list(takewhile(lambda n: n.isdecimal() or n.startswith(("GPU-", "MIG-")), names))
    try:
        found = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return []
    count = sum(line.startswith("GPU ") for line in found.stdout.splitlines())
    return [str(number) for number in range(count)]


def first_gpu(device: str) -> int:
    """The device's place among the visible GPUs."""
    return int(device.partition(":")[2] or 0)


def interpreter(package: str, setting: str | None, root: Path) -> Path:
    """The package's Python: the one named, or else the one that `make` built, or this one."""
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
