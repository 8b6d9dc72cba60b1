"""Folders for work in progress, which outlast a kill. DVC deletes a stage's outs before it runs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from etude.schema.files import remove
from etude.schema.identity import digest
from etude.schema.layout import Project

log = logging.getLogger(__name__)

_FINISHED = "finished"


@contextmanager
def exclusive(project: Project) -> Iterator[None]:
    """Lets one stage run at a time. Killing dvc leaves its stage alive, and the next must wait."""
    project.work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(project.work / "lock")
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another of this project's stages to end.")
        held = lock.acquire()
    with held:
        yield


@contextmanager
def work_folder(project: Project, stage: str, *inputs: object) -> Iterator[Path]:
    """The same folder for the same stage and inputs, until a later stage starts.

    It outlives its stage's success, since a kill can come before DVC has recorded the outs.
    """
    folder = project.work / stage / digest(*inputs)
    discard_finished(project, keep=folder)
    folder.mkdir(parents=True, exist_ok=True)
    yield folder
    for attempt in folder.parent.iterdir():
        (attempt / _FINISHED).touch()


def discard_finished(project: Project, keep: Path | None = None) -> None:
    discarded = project.work / "discarded"
    for marker in list(project.work.glob(f"*/*/{_FINISHED}")):
        if marker.parent != keep:
            # Renamed first, so that half a folder is never taken for progress.
            remove(discarded)
            marker.parent.rename(discarded)
    remove(discarded)
