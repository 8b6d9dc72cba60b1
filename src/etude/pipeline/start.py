"""Where the checkpoint is that `start` names."""

from pathlib import Path

from etude.history.folder import History
from etude.schema.errors import InputError
from etude.schema.layout import CHAMPION, Project


def find_start(start: str, project: Project) -> Path:
    if start != CHAMPION:
        return project.root / Path(start).expanduser()
    if (champion := History.of(project).champion) is None:
        raise InputError(
            "this project has no champion. Use `base`, or a checkpoint's path; in a new clone, "
            "run `dvc pull` first."
        )
    return champion.verified()
