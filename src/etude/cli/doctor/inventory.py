"""Prints what an interpreter has, as JSON. It runs as a script in Pythons that lack Etude.

Its arguments are the modules that must be there. The first one's pins are checked.
"""

import ctypes
import importlib.util
import json
import platform
import sys
from importlib import metadata
from typing import Any

_PINNED = ("torch", "transformers", "peft", "tensordict")
_OPTIONAL = ("bitsandbytes", "flash_attn")


def inventory(modules: list[str]) -> dict[str, Any]:
    owners = metadata.packages_distributions()
    names = {module: owners.get(module, [module])[0] for module in [*modules, *_OPTIONAL]}
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    found: dict[str, Any] = {
        "python": platform.python_version(),
        "versions": {module: _version(name) for module, name in names.items()},
        "problems": [f"{module} is missing" for module in missing] + _conflicts(names[modules[0]]),
        "cuda": None,
        "gpus": [],
    }
    if "torch" not in missing:
        try:
            found |= _devices()
        except Exception as error:
            found["problems"].append(f"torch fails with {type(error).__name__}: {error}")
    return found


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _conflicts(name: str) -> list[str]:
    if _version(name) is None or importlib.util.find_spec("packaging") is None:
        return []
    from packaging.requirements import Requirement

    python = metadata.metadata(name).get_all("Requires-Python") or []
    problems = []
    for line in [*(f"Python{pin}" for pin in python), *(metadata.requires(name) or [])]:
        wanted = Requirement(line)
        is_python = wanted.name == "Python"
        applies = not wanted.marker or wanted.marker.evaluate({"extra": "embedded"})
        if applies and (is_python or wanted.name in _PINNED):
            version = platform.python_version() if is_python else _version(wanted.name)
            if version and not wanted.specifier.contains(version, prereleases=True):
                problems.append(f"{name} needs {wanted.name}{wanted.specifier}, not {version}")
    return problems


def _devices() -> dict[str, Any]:
    import torch

    found: dict[str, Any] = {"cuda": torch.version.cuda}
    if torch.version.cuda:
        found |= {"driver": _driver(), "architectures": torch.cuda.get_arch_list()}
    try:
        cards = [*map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))]
    except RuntimeError as error:
        # As under a driver that is too old: NVML counts the cards, and CUDA cannot open them.
        return found | {"cuda_error": str(error)}
    return found | {
        "gpus": [[card.name, card.total_memory] for card in cards],
        "capabilities": [10 * card.major + card.minor for card in cards],
    }


def _driver() -> str | None:
    """The newest CUDA of the driver's library that this Python loads, perhaps a `compat` one."""
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if status else f"{version.value // 1000}.{version.value % 1000 // 10}"


if __name__ == "__main__":
    print(json.dumps(inventory(sys.argv[1:])))
