"""Disjoint training, validation and test tasks, and the order in which training draws them."""

import random
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from etude.config.settings import DataSettings, TaskSettings
from etude.data.catalog import TaskCatalog
from etude.data.fields import respelled, to_checked_task
from etude.data.generated import generate_splits
from etude.data.holdout import Holdout, SplitHistory, Splits
from etude.data.repeats import duplicates, repeats
from etude.data.slices import by_arrival, slices_of
from etude.data.sources import read_rows
from etude.schema.errors import InputError, MissingValue, NotEnoughData
from etude.schema.identity import derive_seed, digest
from etude.schema.records import Split, Task

HELD_OUT: tuple[Split, Split] = ("test", "val")


def make_splits(
    task: TaskSettings,
    data: DataSettings,
    val_tasks: int,
    test_tasks: int,
    root: Path,
    past: SplitHistory | None = None,
    slices: Sequence[str] = (),
) -> Splits:
    sizes: dict[Split, int] = {"test": test_tasks, "val": val_tasks}
    if data.path is not None:
        splits = _divide(task, data, sizes, root, past or SplitHistory(), slices)
    elif data.val_path or data.test_path:
        raise MissingValue("data.val_path and data.test_path need data.path too.")
    else:
        sizes["train"] = data.generated_tasks
        splits = generate_splits(task, data, sizes, root, past or SplitHistory(), slices)
    if len(splits.design.clusters({t.task_id: 0 for t in splits.tasks["test"]})) < 2:
        hint = "Choose a data.split_by with more values, or raise evaluate.test_tasks."
        raise NotEnoughData(
            f"all the test tasks have the same {data.split_by or 'question'}, so no gain could be "
            f"proved. {hint if data.split_by else 'Add others.'}"
        )
    return splits


def _divide(
    task: TaskSettings,
    data: DataSettings,
    sizes: dict[Split, int],
    root: Path,
    past: SplitHistory,
    named: Sequence[str],
) -> Splits:
    paths: dict[Split, str | None] = {"test": data.test_path, "val": data.val_path}
    sources = {name: DataSettings(path=path) for name, path in paths.items() if path}
    rows = {name: read_rows(source, root) for name, source in (*sources.items(), ("train", data))}
    # The agent must find a held-out task's fields where it finds those of the others.
    rows |= {name: [respelled(r, rows["train"][0].values) for r in rows[name]] for name in sources}
    found = {
        name: [to_checked_task(row, task, data) for row in listed] for name, listed in rows.items()
    }
    read = [member for listed in found.values() for member in listed]
    distinct = {member.task_id: member for member in reversed(read)}
    catalog = TaskCatalog([*distinct.values()], task.reads, past.batches, past.foreign)
    everything = [catalog.identified(member) for _, member in sorted(distinct.items())]
    slices = slices_of(everything, named) | by_arrival(everything, catalog.arrival)
    holdout = Holdout(everything, catalog, slices, data, past, sizes["test"])
    # A task that is in a held-out file is never trained on, nor are its relatives.
    pools: dict[str, list[Task]] = {}
    claimed: list[Task] = []
    for name, listed in found.items():
        own = [catalog.identified(distinct[i]) for i in sorted({t.task_id for t in listed})]
        pools[name] = holdout.unrelated(own, claimed)
        claimed += own
    rest, chosen = pools["train"], {}
    for split, size in sizes.items():
        ranked = holdout.ranked(pools.get(split, rest), split, with_repeats=split in pools)
        chosen[split] = held = holdout.sample(ranked, size)
        if split == "test":
            extras = holdout.extras(ranked, held, is_shared=split not in pools)
            held = [*held, *extras]
        rest = holdout.unrelated(rest, held)
    carved = {split: size for split, size in sizes.items() if split not in pools}
    why = ", not counting those that a champion or `start` was trained on" * bool(holdout.spoiled)
    if not rest or any(len(chosen[split]) < size for split, size in carved.items()):
        raise _too_few(pools["train"], holdout, catalog, data, carved, why, bool(task.reads))
    if len(chosen["test"]) < 2:
        raise NotEnoughData(f"{data.test_path} has fewer than two distinct tasks{why}. Add some.")
    if not chosen["val"]:
        raise NotEnoughData(
            f"{data.val_path} has no tasks that are not test tasks too{why}. Add some."
        )
    design = holdout.design(chosen["test"], extras)
    chosen["test"] += extras
    chosen["train"] = sorted(rest, key=lambda member: digest(data.seed, member.task_id))
    return Splits(
        chosen,
        len(read) - len(distinct),
        len(distinct) - sum(map(len, chosen.values())),
        [*duplicates(rows, found), *repeats(rows, found, catalog)],
        design,
        catalog.new,
    )


def _too_few(
    pool: list[Task],
    holdout: Holdout,
    catalog: TaskCatalog,
    data: DataSettings,
    carved: dict[Split, int],
    why: str,
    reads: bool,
) -> InputError:
    count = holdout.count(holdout.unspoiled(pool))
    related = f" and all that share their {data.split_by}" * bool(data.split_by)
    repeated = (
        f" Tasks with the same {' and '.join(catalog.fields)} count as one."
        + " If other fields tell them apart, name all that the agent reads in task.reads."
        * (not reads)
    ) * (holdout.count(pool) < len(pool))
    return NotEnoughData(
        f"{data.path} has {count} distinct tasks{why}, which leaves none to train on after "
        f"{carved.get('val', 0)} for validation and {carved.get('test', 0)} for the test"
        f"{related}. Add tasks, or lower evaluate.val_tasks and evaluate.test_tasks.{repeated}"
    )


def draw(tasks: list[Task], seed: int, cursor: int, count: int) -> list[Task]:
    """`count` tasks from position `cursor` of an endless series of shuffled passes."""

    @cache
    def shuffled(epoch: int) -> list[Task]:
        return random.Random(derive_seed(seed, "order", epoch)).sample(tasks, len(tasks))

    return [shuffled(at // len(tasks))[at % len(tasks)] for at in range(cursor, cursor + count)]
