"""Recognises the tasks of earlier runs, though columns were added, removed or renamed since."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

from etude.data import questions
from etude.data.questions import FEW_VALUES, FieldHashes, count_questions, question_of
from etude.schema.records import Task

_Fields = tuple[str, ...]
Renames = dict[str, str]  # the fields that old and new tasks share, from the old name to the new


@dataclass(frozen=True)
class FirstSeenTasks:
    """The tasks that one run was the first to meet. History stores its fields by these names."""

    question: list[str]  # the fields that said what they ask
    marks: dict[str, FieldHashes]  # by task id
    # By a task's content id, the id that it keeps from before its columns changed.
    kept_ids: dict[str, str] = field(default_factory=dict)


class TaskCatalog:
    """The present tasks, with what each asks and what it was known as."""

    def __init__(
        self,
        tasks: Sequence[Task],
        reads: Collection[str],
        own: Sequence[FirstSeenTasks] = (),
        others: Sequence[FirstSeenTasks] = (),
    ) -> None:
        """Takes the project's `own` cohorts in order, and a checkpoint's or a sibling's."""
        marks = {task.task_id: questions.field_hashes(task.fields) for task in tasks}
        self.fields = questions.question_fields(tasks, marks.values(), reads)
        now, known = FirstSeenTasks(self.fields, marks), _merged([*own, *others])
        self._kept = {new: old for cohort in own for new, old in cohort.kept_ids.items()}
        first_met = {name: n for n, cohort in reversed([*enumerate(own)]) for name in cohort.marks}
        unmet = [name for name in marks if name not in first_met and name not in self._kept]
        self._keep_ids(now, unmet, _merged(own))
        self.marks = {self._kept.get(name, name): found for name, found in marks.items()}
        new = {self._kept.get(name, name): marks[name] for name in sorted(unmet)}
        kept = {name: self._kept[name] for name in unmet if name in self._kept}
        self.new = FirstSeenTasks(self.fields, new, kept)
        self._question = {n: question_of(m, self.fields) or n for n, m in self.marks.items()}
        self._ids: dict[str, set[str]] = defaultdict(set)
        for name, question in self._question.items():
            self._ids[question].add(name)
        for old in known:
            self._add_former_ids(old, FirstSeenTasks(self.fields, self.marks))
        self._add_edited([*own, *others])
        self._arrival = {
            question: min(first_met.get(name, len(own)) for name in ids)
            for question, ids in self._ids.items()
        }

    def identified(self, task: Task) -> Task:
        """The task with the id that it has always had. The other methods take only such tasks."""
        return Task(self._kept.get(task.task_id, task.task_id), task.fields)

    def question(self, task: Task) -> str:
        return self._question[task.task_id]

    def ids(self, task: Task) -> Set[str]:
        """The ids of all the tasks, past and present, that ask the same."""
        return self._ids[self.question(task)]

    def arrival(self, task: Task) -> int:
        """The number of the cohort that first asked this."""
        return self._arrival[self.question(task)]

    def asked_in(self, task_ids: Collection[str]) -> set[str]:
        """The present questions that any of these tasks, past or present, asks."""
        wanted = set(task_ids)
        return {question for question, ids in self._ids.items() if not ids.isdisjoint(wanted)}

    def _keep_ids(self, now: FirstSeenTasks, unmet: list[str], known: list[FirstSeenTasks]) -> None:
        taken = {self._kept.get(name, name) for name in now.marks}
        for old in known if unmet else []:
            renames = _renames(old, now)
            if not (_tells_apart(old, [*renames]) and _tells_apart(now, [*renames.values()])):
                continue
            free = {question_of(m, renames): n for n, m in old.marks.items() if n not in taken}
            for name in sorted(set(unmet) - self._kept.keys()):
                shared = question_of(now.marks[name], renames.values())
                if shared and (former := free.pop(shared, None)):
                    self._kept[name] = former
                    taken.add(former)

    def _add_former_ids(self, old: FirstSeenTasks, now: FirstSeenTasks) -> None:
        for then, fields in set(_ways_to_compare(old, now)):
            former = defaultdict(list)
            for name, marks in old.marks.items():
                former[question_of(marks, then)].append(name)
            pairs = {(self._question[n], question_of(m, fields)) for n, m in now.marks.items()}
            for question, asked in pairs:
                self._ids[question].update(former.get(asked, ()) if asked else ())

    def _add_edited(self, cohorts: list[FirstSeenTasks]) -> None:
        """Finds reworded tasks by a field such as a row's id, if it also finds unchanged ones."""
        owners: dict[str, dict[str, str]] = defaultdict(dict)
        for name, marks in self.marks.items():
            for column, mark in marks.items():
                owners[column][mark] = self._question[name]
        found = []
        for column in [c for c in owners if len(owners[c]) == len(self.marks)]:
            for cohort in cohorts:
                asks = {n: owners[column].get(m.get(column, "")) for n, m in cohort.marks.items()}
                pairs = [(question, name) for name, question in asks.items() if question]
                if 4 * sum(name in self._ids[question] for question, name in pairs) >= len(pairs):
                    found += pairs
        for question, name in found:
            self._ids[question].add(name)


def _merged(cohorts: Sequence[FirstSeenTasks]) -> list[FirstSeenTasks]:
    """Merges the cohorts that have the same fields, since a year of nights leaves hundreds."""
    kinds: dict[object, FirstSeenTasks] = {}
    for cohort in cohorts:
        key = (tuple(cohort.question), frozenset(_columns(cohort)))
        kinds.setdefault(key, FirstSeenTasks(cohort.question, {})).marks.update(cohort.marks)
    return list(kinds.values())


def _ways_to_compare(old: FirstSeenTasks, now: FirstSeenTasks) -> Iterator[tuple[_Fields, _Fields]]:
    """Old fields and new ones, such that tasks which agree in them ask the same."""
    yield tuple(old.question), tuple(now.question)
    renames = _renames(old, now)
    for whole, then in (
        (old.question, [name for name in old.question if name in renames]),
        (now.question, [name for name in renames if renames[name] in now.question]),
    ):
        fields = [renames[name] for name in then]
        if len(then) == len(whole) or (_tells_apart(old, then) and _tells_apart(now, fields)):
            yield tuple(then), tuple(fields)


def _renames(old: FirstSeenTasks, now: FirstSeenTasks) -> Renames:
    before, after = _columns(old), _columns(now)
    renames = {name: name for name in sorted(before.keys() & after.keys())}
    for name in sorted(before.keys() - after.keys()):
        free = sorted(after.keys() - before.keys() - set(renames.values()))
        overlaps = {other: len(before[name] & after[other]) for other in free}
        best = max(overlaps, key=overlaps.__getitem__, default=None)
        if best and overlaps[best] > min(FEW_VALUES, len(before[name]) // 2):
            renames[name] = best
    return renames


def _columns(cohort: FirstSeenTasks) -> Mapping[str, set[str]]:
    columns = defaultdict(set)
    for marks in cohort.marks.values():
        for name, mark in marks.items():
            columns[name].add(mark)
    return dict(columns)


def _tells_apart(cohort: FirstSeenTasks, fields: list[str]) -> bool:
    """Whether these fields, unlike a label, are enough to know most of its questions by."""
    marks = cohort.marks.values()
    return 2 * count_questions(marks, fields) > count_questions(marks, cohort.question)
