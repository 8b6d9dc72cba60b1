"""The packages and the devices that each engine's interpreter has."""

import json
import os
import subprocess
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from etude.cli.doctor.findings import Check
from etude.engines.devices import first_gpu, visible_gpus
from etude.engines.sizing import Devices
from etude.schema.errors import (
    NotEnoughHardware,
    NotInstalled,
    ProcessFailed,
)

GIB = 2**30

_SHOWN = {
    "etude": ["etude", "torch", "transformers", "peft"],
    "verl": ["verl", "torch", "transformers", "peft"],
    "vllm": ["vllm", "torch", "transformers"],
}
# verl imports the first three without declaring them, and Etude's worker needs the last.
_ALSO_NEEDED = {"verl": ["cachetools", "fastapi", "uvicorn", "pydantic"]}
_VERL_SERIES = "0.9."
_SECONDS = 300


@dataclass(frozen=True)
class Inventory:
    python: str
    versions: dict[str, str | None]
    problems: list[str]
    cuda: str | None  # the version that torch was built for
    gpus: list[tuple[str, int]]  # names and bytes


def take_inventory(package: str, python: Path) -> Inventory:
    script = Path(__file__).with_name("inventory.py")
    modules = [*_SHOWN[package], *_ALSO_NEEDED.get(package, [])]
    command = [str(python), "-B", "-P", str(script), *modules]
    try:
        ran = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProcessFailed(f"{python} does not run: {error}. {_hint(package)}") from None
    with suppress(ValueError, IndexError, TypeError):
        return Inventory(**json.loads(ran.stdout.splitlines()[-1]))
    said = ran.stderr.strip().rpartition("\n")[2] or "nothing"
    raise ProcessFailed(
        f"{python} is no working Python 3.11 or later: it says {said}. {_hint(package)}"
    )


def check_versions(check: Check, package: str, python: Path, found: Inventory) -> None:
    if found.problems:
        raise NotInstalled(f"in {python}, {'; '.join(found.problems)}. {_hint(package)}")
    versions = ", ".join(f"{name} {found.versions[name] or '?'}" for name in _SHOWN[package])
    check.say(f"{python} has Python {found.python}, {versions}.")
    if package == "verl" and not (found.versions["verl"] or "").startswith(_VERL_SERIES):
        check.say(f"Etude is tested with verl {_VERL_SERIES}x only. {_hint(package)}", "warn")


def check_devices(
    check: Check, found: Inventory, device: str, wanted: int | None, hint: str
) -> Devices:
    """With nothing `wanted`, every GPU is."""
    if device == "cpu" or (device == "auto" and not found.gpus):
        count = wanted or 1
        processes = "one process" if count == 1 else f"{count} processes"
        if device == "auto" and visible_gpus():
            check.say(
                "this machine has a GPU that this torch cannot use, so the CPU is taken. Install "
                "a CUDA build of torch that suits the driver, or set model.device to `cpu`.",
                "warn",
            )
        elif device == "auto" and count > 1:
            check.say(f"there is no GPU, so {processes} would share the CPU. {hint}", "warn")
        else:
            check.say(f"the CPU, in {processes}.")
        return Devices(count, None)
    gpus = found.gpus[first_gpu(device) :]
    count = wanted or (1 if ":" in device else max(len(gpus), 1))
    if len(gpus) < count:
        raise NotEnoughHardware(
            f"it needs {count} GPU{'s' * (count > 1)}, and torch sees {len(gpus)} from "
            f"model.device ({device}). {hint}"
        )
    kinds = Counter(f"{name} ({size / GIB:.0f} GiB)" for name, size in gpus[:count])
    check.say(", ".join(f"{number} x {kind}" for kind, number in kinds.items()) + ".")
    return Devices(count, min(size for _, size in gpus[:count]))


def main_memory() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    # A container may be allowed less than the machine has.
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _hint(package: str) -> str:
    if package == "etude":
        return "Install Etude again, with its `embedded` extra."
    setting = "trainer.python" if package == "verl" else "sampler.python"
    return f"Set {setting}; in Etude's repository, `make env-{package}` makes the environment."
