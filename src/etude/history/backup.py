"""The history's copy among DVC's outputs, by which it reaches the remote and other clones."""

import hashlib
import json
import logging
from dataclasses import asdict
from pathlib import Path

from etude.history.events import GateEvent, overruling, shipped_id
from etude.history.folder import EVENTS_FILE, REWARDS_FILE, History
from etude.history.splits import SPLITS_FILE, TASKS_FOLDER, record_trained
from etude.schema.errors import Damaged, InputError, Mismatch
from etude.schema.files import atomic, copy, read_json, write_json
from etude.schema.layout import Project

log = logging.getLogger(__name__)

_CONTENTS_FILE = "contents.json"
_FOLDERS = ("test_sets", "records", TASKS_FOLDER)


def back_up(history: History, target: Path) -> None:
    with history.locked(), atomic(target) as partial:
        partial.mkdir()
        # A damaged copy must not take the place of the last whole one.
        if shipped := history.shipped:
            shipped.verified()
        stored = sorted(name for name in history.protected() if history.stored(name).is_whole)
        write_json(partial / _CONTENTS_FILE, {"versions": stored})
        versions = [f"versions/{version_id}" for version_id in stored]
        for name in (EVENTS_FILE, SPLITS_FILE, REWARDS_FILE, *_FOLDERS, *versions):
            if (history.folder / name).exists():
                copy(history.folder / name, partial / name)
    note_taken(history, dvc_hash(target))


def merge_backup(history: History, source: Path) -> None:
    """Takes in a backup's decisions, unless both copies have changed the champion since parting."""
    backup = History(source)
    theirs, ours = backup.events(), history.events()
    if theirs == ours and _copy_new(source / "records", history.records):
        history.invalidate_track()
    if not (news := _without(theirs, ours)):
        return
    own = _without(ours, theirs)
    while own and _is_adoption(own[-1]):
        own.pop()
    if own and all(map(_is_adoption, news)):
        return
    if _changes_champion(own) and _changes_champion(news):
        log.warning("Warning: %s", _divergence(history, source))
        return
    _check_whole(backup)
    with history.locked():
        for folder in (*_FOLDERS, "versions"):
            _copy_new(source / folder, history.folder / folder)
        splits = backup.read(SPLITS_FILE)
        record_trained(history, splits.pop("trained", []))
        history.update(SPLITS_FILE, **splits)
        history.widen_rewards(backup.read(REWARDS_FILE).get("range", []))
        # The copy that made these decisions has announced and deployed them.
        unannounced = min(len(own), len(ours) - history.local.get("announced", 0))
        history.note(announced=len(theirs) + len(own) - max(unannounced, 0))
        if not _changes_champion(own):
            history.note(deployed=shipped_id(theirs))
        history.invalidate_track()
        # Last, so that an interruption leaves the history as it was.
        own += _without(history.events(), ours + theirs)  # added while the backup was checked
        merged = theirs + own
        history.update(EVENTS_FILE, events=[*map(asdict, merged + overruling(merged))])
    log.info("Took the champion and the gate's tries from %s.", source)


def check_up_to_date(project: Project) -> None:
    """Refuses a copy that lacks decisions, which would ship over the real champion."""
    history, source = History.of(project), project.history_backup
    if lacks(history, History(source).events()):
        raise Mismatch(_divergence(history, source))


def note_taken(history: History, backup_hash: str) -> None:
    """Notes a backup as merged, so that an old dvc.lock is known once DVC has freed its files."""
    with history.locked():
        history.note(backups=sorted({*history.local.get("backups", []), backup_hash}))


def _divergence(history: History, source: Path) -> str:
    return (
        f"{source} has promotions or rollbacks that were made elsewhere, and this copy has others "
        f"of its own. To take the other's champion, move {history.folder} away. To overrule it "
        f"with this one's, delete {source} and dvc.lock."
    )


def lacks(history: History, events: list[GateEvent]) -> bool:
    """Whether the events hold decisions that the history does not."""
    return not all(map(_is_adoption, _without(events, history.events())))


def _without(events: list[GateEvent], others: list[GateEvent]) -> list[GateEvent]:
    known = set(map(_identity, others))
    return [event for event in events if _identity(event) not in known]


def _identity(event: GateEvent) -> tuple[object, ...]:
    # Copies that share a bucket reach the same verdict on a canary, each in its own time.
    when = event.key if "evidence" in event.detail else event.at
    return event.kind, event.version, when, event.kind == "canary_grew" and event.detail["share"]


def _is_adoption(event: GateEvent) -> bool:
    """Whether it followed an alias moved by hand. Each copy does so, which parts no two."""
    return event.kind == "promoted" and not event.key


def _changes_champion(events: list[GateEvent]) -> bool:
    return any(event.kind in ("promoted", "rolled_back") for event in events)


def _check_whole(backup: History) -> None:
    try:
        backup.tries_by_task()
        for version_id in read_json(backup.folder / _CONTENTS_FILE)["versions"]:
            backup.stored(version_id).verified()
    except InputError as error:
        raise Damaged(f"{backup.folder} is not whole. Run `dvc pull --force`.") from error


def _copy_new(source: Path, target: Path) -> bool:
    """Copies what the target lacks, and says whether there was any. Such files never change."""
    new = [path for path in source.glob("[!.]*") if not (target / path.name).exists()]
    for path in new:
        copy(path, target / path.name)
    return bool(new)


def dvc_hash(folder: Path) -> str:
    """A folder's hash as DVC gives it, whose own code is too slow to import here."""
    names = sorted(f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file())
    listing = json.dumps([{"md5": _file_md5(folder / name), "relpath": name} for name in names])
    return hashlib.md5(listing.encode(), usedforsecurity=False).hexdigest() + ".dir"


def _file_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
