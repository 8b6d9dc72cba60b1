"""Finds the champion, and the checkpoint that `start` names."""

from pathlib import Path

from etude.data.storage import is_url
from etude.history.card import StoredVersion
from etude.history.folder import History
from etude.schema.errors import NotFound
from etude.schema.layout import CHAMPION, Project
from etude.storage.checkpoints import download


def champion_of(project: Project) -> StoredVersion:
    if (champion := History.of(project).champion) is None:
        raise NotFound(
            "this project has no champion. Train until a version passes the gate; or in a new "
            "clone, run `dvc pull` first."
        )
    return champion


def find_start(start: str, project: Project) -> Path:
    if start == CHAMPION:
        return champion_of(project).verified()
    if is_url(start):
        return download(start, project.work / "start")
    return project.root / Path(start).expanduser()
