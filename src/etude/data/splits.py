"""Disjoint training, validation and test tasks, and the order in which training draws them."""

import inspect
import json
import random
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from etude.config.references import resolve_function
from etude.config.settings import DataSettings, FieldKind, TaskSettings
from etude.data.fields import family, former_id, respelled, to_task
from etude.data.repeats import repeats
from etude.data.rows import Row, to_row
from etude.data.sources import read_rows
from etude.schema.errors import InputError, suggest
from etude.schema.identity import derive_seed, digest
from etude.schema.records import Split, Task

HELD_OUT: tuple[Split, Split] = ("test", "val")
Identity = dict[str, FieldKind]  # the fields that tell tasks apart
_ANY: FieldKind = "any"


@dataclass(frozen=True)
class Past:
    """What earlier runs did with tasks, by their ids."""

    splits: Mapping[str, list[str]] = field(default_factory=dict)
    trained: Set[str] = frozenset()  # by a version that passed the gate
    tried: Set[str] = frozenset()  # by the gate
    identities: Sequence[Identity] = ()


@dataclass(frozen=True)
class Splits:
    tasks: dict[Split, list[Task]]
    duplicates: int  # dropped
    unused: int = 0  # related to a held-out task or in a held-out file, with no room in its split
    identities: Sequence[Identity] = ()
    repeats: Sequence[str] = ()  # a sentence on each kind of duplicate, with an example


def make_splits(
    task: TaskSettings,
    data: DataSettings,
    val_tasks: int,
    test_tasks: int,
    root: Path,
    past: Past | None = None,
) -> Splits:
    sizes: dict[Split, int] = {"test": test_tasks, "val": val_tasks}
    if data.path is not None:
        splits = _divide(task, data, sizes, root, past or Past())
    elif data.val_path or data.test_path:
        raise InputError("data.val_path and data.test_path need data.path too.")
    else:
        splits = _generate(
            task, data, sizes | {"train": data.generated_tasks}, root, past or Past()
        )
    if len({family(member, data.split_by) for member in splits.tasks["test"]}) < 2:
        raise InputError(
            f"all the test tasks have the same {data.split_by}, so no gain could be proved. Choose "
            "a data.split_by with more values, or raise evaluate.test_tasks."
        )
    return splits


def _divide(
    task: TaskSettings, data: DataSettings, sizes: dict[Split, int], root: Path, past: Past
) -> Splits:
    paths: dict[Split, str | None] = {"test": data.test_path, "val": data.val_path}
    sources = {name: DataSettings(path=path) for name, path in paths.items() if path}
    rows = {name: read_rows(source, root) for name, source in (*sources.items(), ("train", data))}
    # The agent must find a held-out task's fields where it finds those of the others.
    rows |= {name: [respelled(r, rows["train"][0].values) for r in rows[name]] for name in sources}
    found = {name: [_to_task(row, task, data) for row in listed] for name, listed in rows.items()}
    # A task that is in a held-out file is never trained on, nor are its relatives.
    pools: dict[str, list[Task]] = {}
    claimed: set[str] = set()
    seen: set[str] = set()
    for name, listed in found.items():
        distinct = {t.task_id: t for t in reversed(listed) if t.task_id not in seen}
        seen |= distinct.keys()
        pools[name] = _unrelated(list(distinct.values()), claimed, data)
        claimed |= {family(member, data.split_by) for member in listed}
    everything = [member for listed in found.values() for member in listed]
    names = sorted({tuple(sorted(member.fields)) for member in everything})
    identities = [task.reads] if task.reads else [dict.fromkeys(n, _ANY) for n in names]
    _check_recognised(everything, identities, past, data)
    spoiled = {family(t, data.split_by) for t in everything if t.task_id in past.trained}
    rest, chosen = pools["train"], {}
    for split, size in sizes.items():
        fit = _unrelated(pools.get(split, rest), spoiled, data)
        chosen[split] = _ranked(fit, split, data, past)[:size]
        rest = _unrelated(rest, {family(t, data.split_by) for t in chosen[split]}, data)
    carved = {split: size for split, size in sizes.items() if split not in pools}
    why = ", not counting those that a champion was trained on" * bool(spoiled)
    if not rest or any(len(chosen[split]) < size for split, size in carved.items()):
        related = f" and all that share their {data.split_by}" * bool(data.split_by)
        count = len(_unrelated(pools["train"], spoiled, data))
        raise InputError(
            f"{data.path} has {count} distinct tasks{why}, which leaves none to train on after "
            f"{carved.get('val', 0)} for validation and {carved.get('test', 0)} for the test"
            f"{related}. Add tasks, or lower evaluate.val_tasks and evaluate.test_tasks."
        )
    if len(chosen["test"]) < 2:
        raise InputError(f"{data.test_path} has fewer than two distinct tasks{why}. Add some.")
    if not chosen["val"]:
        raise InputError(
            f"{data.val_path} has no tasks that are not test tasks too{why}. Add some."
        )
    chosen["train"] = sorted(rest, key=lambda member: digest(data.seed, member.task_id))
    unused = len(seen) - sum(map(len, chosen.values()))
    return Splits(chosen, len(everything) - len(seen), unused, identities, repeats(rows, found))


def _check_recognised(
    tasks: list[Task], identities: list[Identity], past: Past, data: DataSettings
) -> None:
    """A new column gives old tasks new ids, under which a champion's own could be its test."""
    lost = {*past.trained, *past.tried} - {task.task_id for task in tasks}
    for identity in past.identities:
        if identity not in identities and any(former_id(t, identity) in lost for t in tasks):
            reads = ", ".join(f"{json.dumps(name)}: {kind}" for name, kind in identity.items())
            raise InputError(
                f"{data.path} has tasks that the gate knows, but other fields now tell them apart, "
                f"so they would lose their splits and tries. Set task.reads to {{{reads}}}. The "
                "agent still gets every field."
            )


def _unrelated(tasks: list[Task], families: Set[str], data: DataSettings) -> list[Task]:
    return [task for task in tasks if family(task, data.split_by) not in families]


def _ranked(tasks: list[Task], split: Split, data: DataSettings, past: Past) -> list[Task]:
    """Those that the split had come first, then new ones, and only then another split's.

    Otherwise they go by hash, a family at a time, so that the order of rows is irrelevant.
    """

    def families_in(name: Split) -> set[str]:
        ids = set(past.splits.get(name, []))
        return {family(task, data.split_by) for task in tasks if task.task_id in ids}

    place = {task_id: at for at, task_id in enumerate(past.splits.get(split, []))}
    held_elsewhere = families_in("val" if split == "test" else "test")
    in_training = families_in("train")

    def rank(task: Task) -> tuple[int, bool, bool, bool, str, str]:
        kin = family(task, data.split_by)
        return (
            place.get(task.task_id, len(place)),
            kin in held_elsewhere,
            split == "test" and task.task_id in past.tried,
            kin in in_training,
            digest(data.seed, kin),
            digest(data.seed, task.task_id),
        )

    return sorted(tasks, key=rank)


def _to_task(row: Row, task: TaskSettings, data: DataSettings) -> Task:
    row = respelled(row, {data.split_by} - data.fields.keys() if data.split_by else [])
    made = to_task(row, data.fields, task.reads)
    if data.split_by is not None and made.fields.get(data.split_by) in (None, ""):
        is_absent = data.split_by not in made.fields
        mend = suggest(data.split_by, made.fields) if is_absent else "Fill it in."
        raise InputError(
            f"{row.place}: no value for '{data.split_by}', which data.split_by names. {mend}"
        )
    return made


def _generate(
    task: TaskSettings, data: DataSettings, sizes: dict[Split, int], root: Path, past: Past
) -> Splits:
    if task.generator is None:
        raise InputError("params.yaml: there are no tasks. Set data.path, or task.generator.")
    seen: set[str] = set()
    owners: dict[str, Split] = {}
    tasks: dict[Split, list[Task]] = {split: [] for split in sizes}
    duplicates = unused = 0
    for split, size in sizes.items():
        records = _generated(task, root, split, derive_seed(data.seed, split))
        for number, record in enumerate(records, 1):
            made = _to_task(to_row(f"{task.generator}, {split} task {number}", record), task, data)
            is_spoiled = split != "train" and made.task_id in past.trained
            if made.task_id in seen:
                duplicates += 1
            elif is_spoiled or owners.setdefault(family(made, data.split_by), split) != split:
                unused += 1
            else:
                seen.add(made.task_id)
                tasks[split].append(made)
            if len(tasks[split]) == size or number > 100 * size:
                break
        else:
            # One that runs out, such as an official split, is used whole.
            size = min(size, 2)
        if len(tasks[split]) < size:
            related = f" whose {data.split_by} is in no other split" * bool(data.split_by)
            raise InputError(
                f"{task.generator} gave only {len(tasks[split])} distinct {split} tasks{related}, "
                f"of {size}. Lower data.generated_tasks, evaluate.val_tasks or evaluate.test_tasks."
            )
    return Splits(tasks, duplicates, unused)


def _generated(task: TaskSettings, root: Path, split: Split, seed: int) -> Iterator[object]:
    generator = resolve_function(reference := str(task.generator), root)
    takes_options = "options" in inspect.signature(generator).parameters
    try:
        yield from generator(split, seed, **{"options": task.options} if takes_options else {})
    except InputError:
        raise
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
