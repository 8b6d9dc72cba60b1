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
        if data.val_path or data.test_path:
            raise InputError("data.val_path and data.test_path need data.path too.")
        sizes: dict[Split, int] = {
            "test": test_tasks,
            "val": val_tasks,
            "train": data.generated_tasks,
        }
        return _generate(task, data, sizes, root)
    found = {"train": _read(task, data, root)}
    for split, path in (("val", data.val_path), ("test", data.test_path)):
        if path:
            found[split] = _read(task, DataSettings(path=path, fields=data.fields), root)
    # A task that is held out anywhere is never trained on.
    pools: dict[str, list[Task]] = {}
    seen: set[str] = set()
    for name in reversed(found):
        distinct = {t.task_id: t for t in reversed(found[name]) if t.task_id not in seen}
        seen |= distinct.keys()
        # Ranked by hash, row order is irrelevant, and added tasks never push a trained one into
        # a held-out split.
        pools[name] = sorted(distinct.values(), key=lambda task: digest(data.seed, task.task_id))
    rest = pools["train"]
    carved = {n: size for n, size in (("test", test_tasks), ("val", val_tasks)) if n not in pools}
    if len(rest) <= sum(carved.values()):
        raise InputError(
            f"{data.path} has {len(rest)} distinct tasks, which leaves none to train on after "
            f"{carved.get('val', 0)} for validation and {carved.get('test', 0)} for the test. Add "
            "tasks, or lower evaluate.val_tasks and evaluate.test_tasks."
        )
    for name, size in carved.items():
        pools[name], rest = rest[:size], rest[size:]
    if len(pools["test"]) < 2:
        raise InputError(f"{data.test_path} has fewer than two distinct tasks. Add some.")
    if not pools["val"]:
        raise InputError(f"{data.val_path} has no tasks that are not test tasks too. Add some.")
    return Splits(
        {"test": pools["test"][:test_tasks], "val": pools["val"][:val_tasks], "train": rest},
        duplicates=sum(map(len, found.values())) - len(seen),
    )


def _read(task: TaskSettings, data: DataSettings, root: Path) -> list[Task]:
    return [to_task(row, data.fields, task.reads) for row in read_rows(data, root)]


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
