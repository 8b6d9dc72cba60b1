"""The splits of tasks that a generator makes."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from etude.config.references import resolve_function
from etude.config.settings import DataSettings, TaskSettings
from etude.data.catalog import TaskCatalog
from etude.data.fields import family, to_checked_task
from etude.data.holdout import Holdout, SplitHistory, Splits
from etude.data.rows import to_row
from etude.data.slices import slices_of
from etude.schema.errors import Conflict, InputError, InvalidCode, MissingValue, NotEnoughData
from etude.schema.identity import derive_seed
from etude.schema.records import Split, Task

# A generator makes up to so many times the test's size, to fill small slices from.
_SPARE_TEST_TASKS = 5


def generate_splits(
    task: TaskSettings,
    data: DataSettings,
    sizes: dict[Split, int],
    root: Path,
    past: SplitHistory,
    named: Sequence[str],
) -> Splits:
    if task.generator is None:
        raise MissingValue("params.yaml: there are no tasks. Set data.path, or task.generator.")
    made, dropped, unused = _fill(task, data, sizes, root, past)
    everything = [member for listed in made.values() for member in listed]
    spare: dict[str, Task] = {}
    if slices_of(everything, named):
        more = islice(_generated(task, data, root, "test"), _SPARE_TEST_TASKS * sizes["test"])
        spare, used = {member.task_id: member for member in more}, {t.task_id for t in everything}
        spare = {task_id: member for task_id, member in spare.items() if task_id not in used}
    everything += spare.values()
    catalog = TaskCatalog(everything, task.reads, past.batches, past.foreign)
    everything = [*map(catalog.identified, everything)]
    holdout = Holdout(everything, catalog, slices_of(everything, named), data, past, sizes["test"])
    chosen: dict[Split, list[Task]] = {}
    claimed: list[Task] = []
    for split, listed in made.items():
        own = [*map(catalog.identified, listed)]
        chosen[split] = holdout.unrelated(
            own if split == "train" else holdout.unspoiled(own), claimed
        )
        claimed += chosen[split]
        unused += len(listed) - len(chosen[split])
        if not chosen[split]:
            raise Conflict(
                f"each {split} task of {task.generator} has the {' and '.join(catalog.fields)} of "
                "one in another split. If other fields tell them apart, name all that the agent "
                "reads in task.reads."
            )
    fit = holdout.unspoiled(map(catalog.identified, spare.values()))
    fit = holdout.unrelated(fit, [*chosen["val"], *chosen["train"]])
    extras = holdout.extras(fit, chosen["test"], is_shared=False)
    design = holdout.design(chosen["test"], extras)
    chosen["test"] += extras
    return Splits(chosen, dropped, unused, [], design, catalog.new)


def _fill(
    task: TaskSettings, data: DataSettings, sizes: dict[Split, int], root: Path, past: SplitHistory
) -> tuple[dict[Split, list[Task]], int, int]:
    """Each split's tasks, and how many were left out as duplicates and as relatives."""
    seen: set[str] = set()
    owners: dict[str, Split] = {}
    tasks: dict[Split, list[Task]] = {split: [] for split in sizes}
    dropped = unused = 0
    for split, size in sizes.items():
        for number, made in enumerate(_generated(task, data, root, split), 1):
            is_spoiled = split != "train" and made.task_id in past.trained
            if made.task_id in seen:
                dropped += 1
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
            raise NotEnoughData(
                f"{task.generator} gave only {len(tasks[split])} distinct {split} tasks{related}, "
                f"of {size}. Lower data.generated_tasks, evaluate.val_tasks or evaluate.test_tasks."
            )
    return tasks, dropped, unused


def _generated(task: TaskSettings, data: DataSettings, root: Path, split: Split) -> Iterator[Task]:
    for number, record in enumerate(_records(task, root, split, derive_seed(data.seed, split)), 1):
        yield to_checked_task(
            to_row(f"{task.generator}, {split} task {number}", record), task, data
        )


def _records(task: TaskSettings, root: Path, split: Split, seed: int) -> Iterator[object]:
    generator = resolve_function(reference := str(task.generator), root)
    takes_options = "options" in inspect.signature(generator).parameters
    try:
        yield from generator(split, seed, **{"options": task.options} if takes_options else {})
    except InputError:
        raise
    except Exception as error:
        raise InvalidCode(
            f"{reference} must take (split, seed) and yield tasks, but failed with "
            f"{type(error).__name__}: {error}"
        ) from error
