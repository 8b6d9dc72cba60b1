"""Says which tasks stand in the files more than once."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

from etude.data.catalog import TaskCatalog
from etude.data.rows import Row
from etude.schema.records import Task

Name = TypeVar("Name", bound=str)


def duplicates(rows: Mapping[Name, list[Row]], tasks: Mapping[Name, list[Task]]) -> list[str]:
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


def repeats(
    rows: Mapping[Name, list[Row]], tasks: Mapping[Name, list[Task]], catalog: TaskCatalog
) -> list[str]:
    """Of those that are no duplicates, but ask what an earlier one does."""
    first: dict[str, tuple[str, str]] = {}
    found: dict[str, str] = {}
    for split in rows:
        for row, task in zip(rows[split], tasks[split], strict=True):
            question = catalog.question(catalog.identified(task))
            task_id, place = first.setdefault(question, (task.task_id, row.place))
            if task_id != task.task_id:
                found.setdefault(task.task_id, f"{row.place}, which repeats {place}")
    return [
        f"tasks that repeat the {' and '.join(catalog.fields)} of another, and so never go to "
        f"another split than it: {len(found)}. The first is {example}."
        for example in list(found.values())[:1]
    ]
