"""Remembers which split each task was in, and which a champion was trained on."""

from collections.abc import Iterable

from etude.config.settings import DataSettings
from etude.data.splits import HELD_OUT, Past, Splits
from etude.history.folder import History
from etude.schema.identity import digest

SPLITS_FILE = "splits.json"


def recall(history: History, data: DataSettings) -> Past:
    known = history.read(SPLITS_FILE)
    trained, tried = {*known.get("trained", [])}, {*history.tries_by_task()}
    return Past(known.get(_key(data), {}), trained, tried, known.get("identities", []))


def remember(history: History, data: DataSettings, splits: Splits) -> None:
    """Tasks that have left a held-out split stay listed, and so return to it if it has room."""
    if data.path is None:
        return
    known = history.read(SPLITS_FILE)
    before, identities = known.get(_key(data), {}), known.get("identities", [])
    if new := [identity for identity in splits.identities if identity not in identities]:
        history.update(SPLITS_FILE, identities=[*identities, *new])
    now = {split: [task.task_id for task in splits.tasks[split]] for split in HELD_OUT}
    placed = {task_id for ids in now.values() for task_id in ids}
    for split, ids in now.items():
        ids += [task_id for task_id in before.get(split, []) if task_id not in placed]
    now["train"] = sorted({*before.get("train", []), *(t.task_id for t in splits.tasks["train"])})
    if now != before:
        history.update(SPLITS_FILE, **{_key(data): now})


def remember_trained(history: History, task_ids: Iterable[str]) -> None:
    with history.locked():
        known = history.read(SPLITS_FILE).get("trained", [])
        history.update(SPLITS_FILE, trained=sorted({*known, *task_ids}))


def _key(data: DataSettings) -> str:
    return digest(data.seed, data.split_by)
