"""What the folders of a version's rounds hold."""

from collections.abc import Iterator
from pathlib import Path

from etude.schema.files import read_json
from etude.schema.layout import LEDGER_FILE, ROLLOUTS_FILE, SHOWN_FILE, Project
from etude.schema.records import Status, Task
from etude.schema.tables import ROLLOUTS, TASKS, are_whole


def is_adapted(folder: Path) -> bool:
    """A damaged round is written again, from the rollouts that its store still has."""
    return (folder / "samples" / LEDGER_FILE).exists() and are_whole(folder)


def tasks_met(project: Project, folders: list[Path]) -> Iterator[Task]:
    for folder in folders:
        for rollout in ROLLOUTS.read(folder / "rollouts" / ROLLOUTS_FILE):
            if rollout.status is not Status.CANCELLED:
                yield Task(rollout.task_id, rollout.task)
        if (file := folder / "rollouts" / SHOWN_FILE).exists():
            shown = set(read_json(file)["tasks"])
            yield from (t for t in TASKS.read(project.tasks("train")) if t.task_id in shown)
