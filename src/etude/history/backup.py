"""The history's copy among DVC's outputs, by which it reaches the remote and other clones."""

import logging
from pathlib import Path

from etude.history.events import shipped_id
from etude.history.folder import EVENTS_FILE, History
from etude.history.splits import SPLITS_FILE, remember_trained
from etude.schema.files import atomic, copy

log = logging.getLogger(__name__)

_FOLDERS = ("test_sets", "records")


def back_up(history: History, target: Path) -> None:
    with history.locked(), atomic(target) as partial:
        partial.mkdir()
        versions = [f"versions/{version_id}" for version_id in history.protected()]
        for name in (EVENTS_FILE, SPLITS_FILE, *_FOLDERS, *versions):
            if (history.folder / name).exists():
                copy(history.folder / name, partial / name)


def catch_up(history: History, source: Path) -> None:
    """Takes a backup that goes on from where the history stands. An older one changes nothing."""
    backup = History(source)
    theirs, ours = backup.events(), history.events()
    if ours[: len(theirs)] == theirs:
        return
    if theirs[: len(ours)] != ours:
        log.warning(
            "Warning: %s has decisions that were made elsewhere. This copy keeps its own champion "
            "and count of tries. To take the other's, move %s away.",
            source,
            history.folder,
        )
        return
    with history.locked():
        for folder in (*_FOLDERS, "versions"):
            for path in (source / folder).glob("[!.]*"):
                target = history.folder / folder / path.name
                if folder == "records" or not target.exists():
                    copy(path, target)
        splits = backup.read(SPLITS_FILE)
        remember_trained(history, splits.pop("trained", []))
        history.update(SPLITS_FILE, **splits)
        # The copy that made these decisions has announced and deployed them.
        history.note(announced=len(theirs), deployed=shipped_id(theirs))
        history.outdate_track()
        # Last, so that an interruption leaves the history as it was.
        copy(source / EVENTS_FILE, history.folder / EVENTS_FILE)
    log.info("Took the champion and the gate's tries from %s.", source)
