"""Disjoint training, validation and test tasks, and the order in which training draws them."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from etude.config.references import resolve_function
from etude.config.settings import DataSettings, TaskSettings
from etude.data.fields import to_task
from etude.data.rows import to_row
from etude.data.sources import read_rows
from etude.schema.errors import InputError
from etude.schema.identity import derive_seed, digest
from etude.schema.records import Split, Task


@dataclass(frozen=True)
class Splits:
    tasks: dict[Split, list[Task]]
    duplicates: int  # dropped


def make_splits(
    task: TaskSettings, data: DataSettings, val_tasks: int, test_tasks: int, root: Path
) -> Splits:
    if data.path is None:
        sizes: dict[Split, int] = {
            "test": test_tasks,
            "val": val_tasks,
            "train": data.generated_tasks,
        }
        return _generate(task, data, sizes, root)
    found = [to_task(row, data.fields, task.reads) for row in read_rows(data, root)]
    distinct = {task.task_id: task for task in reversed(found)}
    if len(distinct) <= val_tasks + test_tasks:
        raise InputError(
            f"{data.path} has {len(distinct)} distinct tasks, which leaves none to train on after "
            f"{val_tasks} for validation and {test_tasks} for the test. Add tasks, or lower "
            "evaluate.val_tasks and evaluate.test_tasks in params.yaml."
        )
    # Ranked by hash, row order is irrelevant, and added tasks never push a trained one into a
    # held-out split.
    ranked = sorted(distinct.values(), key=lambda task: digest(data.seed, task.task_id))
    held_out = test_tasks + val_tasks
    return Splits(
        {
            "test": ranked[:test_tasks],
            "val": ranked[test_tasks:held_out],
            "train": ranked[held_out:],
        },
        duplicates=len(found) - len(distinct),
    )


def _generate(
    task: TaskSettings, data: DataSettings, sizes: dict[Split, int], root: Path
) -> Splits:
    if task.generator is None:
        raise InputError("params.yaml: there are no tasks. Set data.path, or task.generator.")
    seen: set[str] = set()
    tasks: dict[Split, list[Task]] = {split: [] for split in sizes}
    duplicates = 0
    for split, size in sizes.items():
        records = _generated(task.generator, root, split, derive_seed(data.seed, split))
        for number, record in enumerate(records, 1):
            row = to_row(f"{task.generator}, {split} task {number}", record)
            candidate = to_task(row, data.fields, task.reads)
            if candidate.task_id in seen:
                duplicates += 1
            else:
                seen.add(candidate.task_id)
                tasks[split].append(candidate)
            if len(tasks[split]) == size or number > 100 * size:
                break
        if len(tasks[split]) < size:
            raise InputError(
                f"{task.generator} gave only {len(tasks[split])} distinct {split} tasks of {size}. "
                "Lower data.generated_tasks, evaluate.val_tasks or evaluate.test_tasks."
            )
    return Splits(tasks, duplicates)


def _generated(reference: str, root: Path, split: Split, seed: int) -> Iterator[object]:
    generator = resolve_function(reference, root)
    try:
        yield from generator(split, seed)
    except Exception as error:
        raise InputError(
            f"{reference} must take (split, seed) and yield tasks, but failed with "
            f"{type(error).__name__}: {error}"
        ) from error


def draw(tasks: list[Task], seed: int, cursor: int, count: int) -> list[Task]:
    """`count` tasks from position `cursor` of an endless series of shuffled passes."""

    @cache
    def shuffled(epoch: int) -> list[Task]:
        return random.Random(derive_seed(seed, "order", epoch)).sample(tasks, len(tasks))

    return [shuffled(at // len(tasks))[at % len(tasks)] for at in range(cursor, cursor + count)]
