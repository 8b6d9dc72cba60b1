"""Remembers every task, which split it was in, and whether a champion was trained on it."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from etude.config.settings import DataSettings
from etude.data.catalog import FirstSeenTasks
from etude.data.holdout import HELD_OUT, SplitHistory, Splits
from etude.history.folder import History
from etude.history.provenance import Provenance
from etude.schema.identity import digest
from etude.schema.version import Version

SPLITS_FILE = "splits.json"
TASKS_FOLDER = "tasks"


def read_split_history(
    history: History, data: DataSettings, start: Path | None = None
) -> SplitHistory:
    known, origin = history.read(SPLITS_FILE), provenance_of(history, start)
    return SplitHistory(
        splits=known.get(_key(data)) or _siblings_splits(history, data),
        trained={*known.get("trained", []), *_trained_ids(history, origin)},
        tries=history.tries_with_siblings(),
        batches=batches_of(history),
        foreign=[*origin.trained, *(b for other in history.siblings for b in batches_of(other))],
    )


def _siblings_splits(history: History, data: DataSettings) -> dict[str, list[str]]:
    """The other experiments' splits, which a new one takes so that results can be compared."""
    splits: dict[str, list[str]] = defaultdict(list)
    for other in history.siblings:
        for split, ids in other.read(SPLITS_FILE).get(_key(data), {}).items():
            splits[split] += ids
    return {split: [*dict.fromkeys(ids)] for split, ids in splits.items()}


def provenance_of(history: History, checkpoint: Path | None) -> Provenance:
    """A checkpoint's provenance. Format 1 may have none, but what passed the gate is known."""
    if checkpoint is None:
        return Provenance()
    version = Version.read(checkpoint)
    has_passed = any(e.kind == "passed" and e.version == version.id for e in history.events())
    return Provenance.read(checkpoint) or Provenance(is_whole=has_passed or not version.parent)


def _trained_ids(history: History, origin: Provenance) -> set[str]:
    """The tasks that it was trained on, or if not known, all that were ever training tasks."""
    if origin.is_whole:
        return origin.task_ids
    known = [each.read(SPLITS_FILE) for each in (history, *history.siblings)]
    splits = [found for file in known for found in file.values() if isinstance(found, dict)]
    return origin.task_ids.union(*(found["train"] for found in splits))


def batches_of(history: History) -> list[FirstSeenTasks]:
    files = sorted((history.folder / TASKS_FOLDER).glob("[!.]*.json"))
    return [FirstSeenTasks(**history.read(f"{TASKS_FOLDER}/{file.name}")) for file in files]


def add_batch(history: History, batch: FirstSeenTasks) -> None:
    """Adds a batch's new tasks. No file is ever changed, so that backups only add."""
    with history.locked():
        batches = batches_of(history)
        known = {task_id for earlier in batches for task_id in earlier.marks}
        marks = {n: m for n, m in batch.marks.items() if n not in known or batch.kept_ids}
        if marks:
            content = vars(FirstSeenTasks(batch.question, marks, batch.kept_ids))
            history.update(f"{TASKS_FOLDER}/{len(batches):06}-{digest(content)}.json", **content)


def record_splits(history: History, data: DataSettings, splits: Splits) -> None:
    """Notes the splits. A task that left a held-out one stays listed, to return if it has room."""
    add_batch(history, splits.new)
    if data.path is None:
        return
    before = history.read(SPLITS_FILE).get(_key(data), {})
    now = {split: [task.task_id for task in splits.tasks[split]] for split in HELD_OUT}
    placed = {task_id for ids in now.values() for task_id in ids}
    for split, ids in now.items():
        ids += [task_id for task_id in before.get(split, []) if task_id not in placed]
    now["train"] = sorted({*before.get("train", []), *(t.task_id for t in splits.tasks["train"])})
    if now != before:
        history.update(SPLITS_FILE, **{_key(data): now})


def record_provenance(history: History, checkpoint: Path) -> None:
    origin = provenance_of(history, checkpoint)
    for batch in origin.trained:
        add_batch(history, batch)
    record_trained(history, _trained_ids(history, origin))


def record_trained(history: History, task_ids: Iterable[str]) -> None:
    with history.locked():
        known = history.read(SPLITS_FILE).get("trained", [])
        history.update(SPLITS_FILE, trained=sorted({*known, *task_ids}))


def _key(data: DataSettings) -> str:
    return digest(data.seed, data.split_by)
