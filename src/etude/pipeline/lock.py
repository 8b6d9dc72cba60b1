"""The project's lock: one run at a time, whoever starts it.

An executor holds it for its whole run. A plain `dvc repro` holds nothing between its stages,
so each of them notes the dvc process, which has the project for as long as it lives.
"""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil
from filelock import FileLock, Timeout

from etude.resident.owner import identity_of, living
from etude.schema.errors import InputError, ProjectBusy
from etude.schema.files import read_json, write_json
from etude.schema.layout import Project
from etude.schema.records import Json
from etude.utils.work import exclusive

_TOKEN_VARIABLE = "ETUDE_CLAIM"


@contextmanager
def project_lock(project: Project, name: str) -> Iterator[dict[str, str]]:
    """Keeps other runs out. Yields the variables that let a child process in."""
    if inherits_lock(project):
        yield {}
        return
    token = secrets.token_hex(8)
    with ExitStack() as stack:
        with _deciding(project):
            stack.enter_context(_free(project))
            _note(project, name, psutil.Process(), token)
        # Killing dvc leaves its stage running.
        with exclusive(project):
            pass
        yield {_TOKEN_VARIABLE: token}


def lock_for_dvc(project: Project, dvc: psutil.Process | None) -> None:
    """Notes the dvc process that started this stage as the holder, if the project is free."""
    with _deciding(project), _free(project, dvc), suppress(psutil.NoSuchProcess):
        if dvc and _holder(project).get("process") != identity_of(dvc):
            _note(project, "dvc", dvc, None)


def inherits_lock(project: Project) -> bool:
    """Whether this process was started by the one that holds the lock."""
    token = os.environ.get(_TOKEN_VARIABLE)
    return bool(token) and token == _holder(project).get("token")


def _deciding(project: Project) -> FileLock:
    """A lock around trying the project's, or one who only tries would look like its holder."""
    project.work.mkdir(parents=True, exist_ok=True)
    return FileLock(project.work / "claim.turn")


@contextmanager
def _free(project: Project, own: psutil.Process | None = None) -> Iterator[None]:
    holder, lock = _holder(project), FileLock(project.work / "claim.lock")
    if holder and not holder["token"] and living(holder["process"]) not in (None, own):
        raise _busy(holder)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise _busy(holder) from None
    try:
        yield
    finally:
        lock.release()


def _busy(holder: Json) -> ProjectBusy:
    who = "another run"
    if holder:
        since = time.strftime("%Y-%m-%d %H:%M", time.localtime(holder["since"]))
        who = f"{holder['name']} (process {holder['process'][0]}, since {since})"
    return ProjectBusy(f"this project is in use by {who}. Wait for that to end, or stop it.")


def _note(project: Project, name: str, process: psutil.Process, token: str | None) -> None:
    holder = {"name": name, "process": identity_of(process), "since": time.time(), "token": token}
    write_json(project.work / "claim.json", holder)


def _holder(project: Project) -> Json:
    try:
        return read_json(project.work / "claim.json")
    except InputError:
        return {}
