"""The owner of a run: the process in which DVC starts its stages."""

from contextlib import suppress
from pathlib import Path

import psutil

Identity = list[int]


def find_owner(worker: str) -> psutil.Process | None:
    """The nearest process above this one that is dvc, or that runs the module `worker`."""
    return next((above for above in psutil.Process().parents() if _runs_dvc(above, worker)), None)


def identity_of(process: psutil.Process) -> Identity:
    """Its id, which may be reused, and its start: since the boot, as the clock may be set."""
    return [process.pid, round(100 * (process.create_time() - psutil.boot_time()))]


def living(identity: Identity) -> psutil.Process | None:
    with suppress(psutil.Error):
        process = psutil.Process(identity[0])
        if identity_of(process) == identity and is_alive(process):
            return process
    return None


def is_alive(process: psutil.Process | None) -> bool:
    with suppress(psutil.Error):
        return bool(process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _runs_dvc(process: psutil.Process, worker: str) -> bool:
    """As a program, as a script of Python's, or as `python -m dvc`."""
    try:
        words = [Path(word).name for word in process.cmdline()[:4]]
    except psutil.Error:
        return False
    if words and words[0].lower().startswith("python"):
        return "dvc" in words[:3] or worker in words
    return words[:1] == ["dvc"]
