"""How the test tasks were drawn, which the gate needs to read their results rightly."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from etude.schema.files import read_json, write_json
from etude.schema.records import Task


@dataclass(frozen=True)
class SliceTasks:
    """A slice: the test tasks that have one value of a field."""

    field: str
    value: str
    task_ids: list[str]


@dataclass(frozen=True)
class HoldoutDesign:
    """How the test tasks were drawn. By default they are an even sample, and none is related."""

    slices: list[SliceTasks] = field(default_factory=list)
    # Drawn to fill small slices, and so no part of the gain on the whole.
    extras: list[str] = field(default_factory=list)
    families: dict[str, str] = field(default_factory=dict)  # by task id, where it has relatives
    largest_family: int = 1  # that the test could have drawn
    untested_share: float = 0.0  # of all tasks, those in still larger families
    former_ids: list[str] = field(default_factory=list)  # of tasks that ask the same as these
    unrated_share: float = 0.0  # of traffic's episodes; the test tasks are all rated ones

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = read_json(path)
        return cls([SliceTasks(**each) for each in stored.pop("slices")], **stored)

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))

    def counted(self, tasks: Iterable[Task]) -> list[str]:
        """The ids that a try on these tasks counts against."""
        return sorted({*(task.task_id for task in tasks), *self.former_ids})

    def even(self, values: Mapping[str, float]) -> dict[str, float]:
        """From a value for each task, those of the even sample."""
        extras = set(self.extras)
        return {task_id: value for task_id, value in values.items() if task_id not in extras}

    def clusters(self, values: Mapping[str, float]) -> list[list[float]]:
        """The even sample's values, with those of related tasks together."""
        clusters = defaultdict(list)
        for task_id, value in self.even(values).items():
            clusters[self.families.get(task_id, task_id)].append(value)
        return list(clusters.values())
