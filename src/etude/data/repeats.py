"""Says which tasks stand in the files more than once."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

from etude.data.rows import Row
from etude.schema.records import Task

Name = TypeVar("Name", bound=str)


def repeats(rows: Mapping[Name, list[Row]], tasks: Mapping[Name, list[Task]]) -> list[str]:
    """Both go by split, with the one that keeps a shared task first."""
    first: dict[str, tuple[str, str]] = {}
    found = defaultdict(list)
    for split in rows:
        for row, task in zip(rows[split], tasks[split], strict=True):
            if task.task_id in first:
                owner, place = first[task.task_id]
                found[split, owner].append(f"{row.place}, which is the same as {place}")
            else:
                first[task.task_id] = split, row.place
    return [
        f"{split} tasks that {'are duplicates' if split == owner else f'are {owner} tasks too'}, "
        f"and are dropped: {len(places)}. The first is {places[0]}."
        for (split, owner), places in found.items()
    ]
