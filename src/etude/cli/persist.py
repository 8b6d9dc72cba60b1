"""`etude persist`: sends the logs to `paths.persist_root`, as a batch job does when it ends."""

from pathlib import Path

from etude.schema.layout import Project
from etude.storage import persist


def run(project: Path) -> None:
    files = Project(project)
    if not (files.plan("track").exists() and persist(files, is_finished=False)):
        print("Nothing was sent: no run with paths.persist_root has been planned here.")
