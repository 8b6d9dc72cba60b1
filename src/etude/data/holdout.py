"""Draws held-out tasks: an even sample of the present data, and enough of each slice."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

from etude.config.settings import DataSettings
from etude.data.catalog import FirstSeenTasks, TaskCatalog
from etude.data.fields import family
from etude.data.slices import ARRIVAL, Slice, Slices
from etude.schema.design import HoldoutDesign, SliceTasks
from etude.schema.identity import derive_seed, digest
from etude.schema.records import Split, Task

# With so many, a fall from 0.9 to 0.1 is missed less than once in a thousand times.
SLICE_TASKS = 25
_SMALL_SLICE_TASKS = 12
_MANY_FAMILIES = 10
_UNEVEN_SHARE = 0.1
_WORN_AFTER = 30  # tries, by when champions have been chosen to suit a task
# How many times the bound counts a family that it has not seen, at a first try.
_UNSEEN_WEIGHT = 3.7
HELD_OUT: tuple[Split, Split] = ("test", "val")


@dataclass(frozen=True)
class SplitHistory:
    """What earlier runs did with tasks, by their ids."""

    splits: Mapping[str, list[str]] = field(default_factory=dict)
    trained: Set[str] = frozenset()  # by `start`, or by a version that passed the gate
    tries: Mapping[str, int] = field(default_factory=dict)  # of the gate
    batches: Sequence[FirstSeenTasks] = ()
    foreign: Sequence[FirstSeenTasks] = ()  # those of `start`, and of other experiments


@dataclass(frozen=True)
class Splits:
    """The training, validation and test tasks, and what was left out of them."""

    tasks: dict[Split, list[Task]]
    duplicates: int  # dropped
    unused: int  # related to a held-out task or in a held-out file, with no room in its split
    repeats: Sequence[str]  # a sentence on each kind of duplicate or repeat, with an example
    design: HoldoutDesign
    new: FirstSeenTasks  # the tasks that no earlier run has met


class HoldoutSplitter:
    """Chooses held-out tasks, so that no relative of one is, or has been, trained on."""

    def __init__(
        self,
        tasks: list[Task],
        catalog: TaskCatalog,
        slices: Slices,
        data: DataSettings,
        past: SplitHistory,
        test_size: int,
    ) -> None:
        self._tasks, self._catalog, self._data, self._past = tasks, catalog, data, past
        self._slices, self._test_size = slices, test_size
        self._family: dict[str, str] = {}
        self._members: dict[str, list[Task]] = defaultdict(list)
        for task in tasks:
            marks = catalog.marks[task.task_id]
            kin = marks.get(data.split_by, "") if data.split_by else catalog.question(task)
            self._family[task.task_id] = kin
            self._members[kin].append(task)
        self._sizes = {kin: len(self._questions(of)) for kin, of in self._members.items()}
        self._largest = _largest_to_test(self._sizes.values(), test_size)
        self.leaked = self._leaked()

    def _leaked(self) -> set[str]:
        """The ids of tasks that were trained on, or whose relative was, even one now removed."""
        catalog, past, split_by = self._catalog, self._past, str(self._data.split_by)
        asked = catalog.asked_in(past.trained)
        families = {
            marks[split_by]
            for cohort in (*past.batches, *past.foreign)
            for task_id, marks in cohort.marks.items()
            if split_by in marks and task_id in past.trained
        }
        families |= {self._family[name] for name in self._family.keys() & past.trained}
        related = {name for name, kin in self._family.items() if kin in families}
        return related | {task.task_id for task in self._tasks if catalog.question(task) in asked}

    def without_leaks(self, tasks: Iterable[Task]) -> list[Task]:
        return [task for task in tasks if task.task_id not in self.leaked]

    def has_room(self, size: int) -> bool:
        """Whether so many can be held out, with nearly their share of tasks of each age."""
        one_of_each = {self._catalog.question(task): task for task in self._tasks}.values()
        ages = Counter(map(self._catalog.arrival, one_of_each))
        free = Counter(map(self._catalog.arrival, self.without_leaks(one_of_each)))
        lacking = (size * count / ages.total() - free[age] for age, count in ages.items())
        return sum(max(count, 0) for count in lacking) <= _UNEVEN_SHARE * size

    def _questions(self, tasks: Iterable[Task]) -> set[str]:
        return set(map(self._catalog.question, tasks))

    def count(self, tasks: list[Task]) -> int:
        """The number of distinct questions."""
        return len(self._questions(tasks))

    def unrelated(self, tasks: list[Task], others: list[Task]) -> list[Task]:
        questions, families = self._questions(others), {self._family[t.task_id] for t in others}
        strangers = (task for task in tasks if self._family[task.task_id] not in families)
        return [task for task in strangers if self._catalog.question(task) not in questions]

    def ranked(self, pool: list[Task], split: Split, *, with_repeats: bool) -> list[Task]:
        """The tasks that may be held out: first the split's own, then new ones, then another's.

        Otherwise they go by hash, a family at a time, so that the order of rows is irrelevant.
        """
        catalog, past, seed = self._catalog, self._past, self._data.seed

        def families_in(name: Split) -> set[str]:
            asked = catalog.asked_in(past.splits.get(name, []))
            return {self._family[t.task_id] for t in self._tasks if catalog.question(t) in asked}

        worn = {name for name, count in past.tries.items() if count >= _WORN_AFTER}
        own = (name for name in past.splits.get(split, []) if split != "test" or name not in worn)
        place = {task_id: at for at, task_id in enumerate(own)}
        asked_here, tried = catalog.asked_in(place), catalog.asked_in(past.tries.keys())
        held = {q: catalog.ids(t) for t in pool if (q := catalog.question(t)) in asked_here}
        places = {q: min(map(place.__getitem__, place.keys() & ids)) for q, ids in held.items()}
        here, in_training = families_in(split), families_in("train")
        elsewhere = families_in("val" if split == "test" else "test")
        order = {kin: digest(seed, self._name(kin)) for kin in self._members}

        def rank(task: Task) -> tuple[object, ...]:
            kin, question = self._family[task.task_id], catalog.question(task)
            return (
                places.get(question, len(place)),
                place.get(task.task_id, len(place)),
                self._sizes[kin] > self._largest,
                kin in elsewhere,
                split == "test" and question in tried,
                kin in in_training,
                "" if kin in here else order[kin],
                digest(seed, task.task_id),
            )

        ranked = sorted(self.without_leaks(pool), key=rank)
        first = {catalog.question(task): task for task in reversed(ranked)}
        return [task for task in ranked if with_repeats or first[catalog.question(task)] is task]

    def _name(self, kin: str) -> str:
        return min(family(task, self._data.split_by) for task in self._members[kin])

    def sample(self, ranked: list[Task], size: int) -> list[Task]:
        """The first of each stratum, as many as its share of the data.

        So the sample is even, whichever tasks the ranking prefers or have leaked into training.
        """
        strata = self._strata
        one_of_each = {self._catalog.question(task): task for task in self._tasks}
        sizes = Counter(strata[task.task_id] for task in one_of_each.values())
        # So that a stratum whose share is less than one task has that chance of one.
        taken = {key: derive_seed(self._data.seed, key) / 2**63 for key in set(strata.values())}
        order = {}
        for task in ranked:
            key = strata[task.task_id]
            order[task.task_id] = taken[key] / max(sizes[key], 1)
            taken[key] += 1
        return sorted(ranked, key=lambda task: order[task.task_id])[:size]

    @cached_property
    def _strata(self) -> dict[str, tuple[object, ...]]:
        """By task id: when it came, when its family did, and its smallest slice's value."""
        smallest: dict[str, str] = {}
        for key, ids in sorted(self._slices.items(), key=lambda item: -len(item[1])):
            # A task from each slice of few families would leave training none of them.
            if key[0] != ARRIVAL and len({self._family[name] for name in ids}) >= _MANY_FAMILIES:
                smallest |= dict.fromkeys(ids, key[1])
        arrival = self._catalog.arrival
        began = {kin: min(map(arrival, members)) for kin, members in self._members.items()}
        return {
            t.task_id: (arrival(t), began[self._family[t.task_id]], smallest.get(t.task_id))
            for t in self._tasks
        }

    def extras(self, ranked: list[Task], chosen: list[Task], *, is_shared: bool) -> list[Task]:
        """More test tasks, for slices that have few. Training keeps half of what `is_shared`."""
        drawn = {task.task_id for task in chosen}
        short: dict[Slice, int] = {}
        for key, ids in self._slices.items():
            spare = max(len(ids) // 4, min(_SMALL_SLICE_TASKS, len(ids) // 2))
            wanted = min(SLICE_TASKS, self._test_size // 2, spare if is_shared else len(ids))
            if key[0] != self._data.split_by and wanted > len(ids & drawn):
                short[key] = wanted - len(ids & drawn)
        held, extras = {self._family[task_id] for task_id in drawn}, []
        room = sum(size for kin, size in self._sizes.items() if kin not in held) // 2
        for task in ranked:
            kin = self._family[task.task_id]
            cost = self._sizes[kin] if is_shared and kin not in held else 0
            helped = [key for key in short if short[key] > 0 and task.task_id in self._slices[key]]
            if helped and task.task_id not in drawn and cost <= room:
                extras.append(task)
                held.add(kin)
                room -= cost
                short |= {key: short[key] - 1 for key in helped}
        return extras

    def design(self, even: list[Task], extras: list[Task]) -> HoldoutDesign:
        test = [*even, *extras]
        families = {task.task_id: self._family[task.task_id] for task in even}
        ids, tested = {task.task_id for task in test}, Counter(families.values())
        untested = [n for kin, n in self._sizes.items() if n > self._largest and kin not in tested]
        return HoldoutDesign(
            [SliceTasks(*key, sorted(members & ids)) for key, members in self._slices.items()],
            [task.task_id for task in extras],
            {task_id: kin for task_id, kin in families.items() if tested[kin] > 1},
            self._largest,
            sum(untested) / sum(self._sizes.values()),
            sorted({name for task in test for name in self._catalog.ids(task)} - ids),
        )


def _largest_to_test(sizes: Iterable[int], test_size: int) -> int:
    """The size of the largest family that the test may draw.

    The gate must allow for an unseen family as large as any that could be drawn. So where a few are
    far larger than the rest, it costs less to leave them to training and count them as lost.
    """
    counts = Counter(sizes)
    total = sum(size * count for size, count in counts.items())

    def cost(limit: int) -> float:
        left_out = sum(size * count for size, count in counts.items() if size > limit)
        return left_out / total + _UNSEEN_WEIGHT * limit / test_size

    return min(sorted(counts), key=cost)
