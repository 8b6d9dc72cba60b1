"""What a checkpoint and its ancestors were made from. It goes wherever the checkpoint is copied."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from etude.data.catalog import FirstSeenTasks
from etude.data.questions import FieldHashes, field_hashes, question_fields
from etude.schema.files import read_json, write_json
from etude.schema.records import Task

PROVENANCE_FILE = "provenance.json"


class Provenance(BaseModel, frozen=True):
    """The tasks that a checkpoint's line was trained on, and the templates that it began with."""

    trained: list[FirstSeenTasks] = []
    is_whole: bool = True  # not if an ancestor has no such file, and never passed the gate here
    # By name, a hash of each template as the settings gave it, before any search rewrote it.
    templates: dict[str, str] = {}

    @classmethod
    def read(cls, checkpoint: Path) -> Self | None:
        path = checkpoint / PROVENANCE_FILE
        return cls.model_validate(read_json(path)) if path.exists() else None

    def write(self, checkpoint: Path) -> None:
        write_json(checkpoint / PROVENANCE_FILE, self.model_dump())

    @property
    def task_ids(self) -> set[str]:
        return {task_id for batch in self.trained for task_id in batch.marks}

    @cached_property
    def _marks(self) -> dict[str, FieldHashes]:
        return {name: marks for batch in self.trained for name, marks in batch.marks.items()}

    def has(self, task: Task) -> bool:
        """Whether it was last trained on with these very fields."""
        return self._marks.get(task.task_id) == field_hashes(task.fields)

    def after_training_on(self, tasks: Iterable[Task], *, are_examples: bool) -> Self:
        met = {task.task_id: task for task in tasks}
        new = {task_id: task for task_id, task in met.items() if not self.has(task)}
        marks = {task_id: field_hashes(new[task_id].fields) for task_id in sorted(new)}
        # Tasks will be compared by the fields that then say what they ask. Examples have others.
        fields = sorted({name for found in marks.values() for name in found})
        if are_examples:
            fields = question_fields([*new.values()], marks.values(), ())
        batches = [FirstSeenTasks(fields, marks)] if new else []
        trained = [*self.trained, *batches]
        return type(self)(trained=trained, is_whole=self.is_whole, templates=self.templates)
