"""Which of the history's backups dvc.lock names."""

import hashlib
import json
import re
from pathlib import Path

from etude.history.events import GateEvent
from etude.history.folder import EVENTS_FILE

_ENTRY = re.compile(r"path: runs/_history\n(?: +\w+: .*\n)*? +md5: (\S+)")


def locked_hash(root: Path) -> str | None:
    found = _ENTRY.search((root / "dvc.lock").read_text(encoding="utf-8"))
    return found[1] if found else None


def dvc_hash(folder: Path) -> str:
    """As DVC names a folder. Its own code is too slow to import at every `plan` and `track`."""
    names = sorted(f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file())
    listing = json.dumps([{"md5": _file_md5(folder / name), "relpath": name} for name in names])
    return hashlib.md5(listing.encode(), usedforsecurity=False).hexdigest() + ".dir"


def cached_events(root: Path, backup_hash: str) -> list[GateEvent] | None:
    """A backup's events, if DVC's cache has them."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        with Repo(str(root)) as repo:
            place = repo.cache.local.oid_to_path
            files = {
                f["relpath"]: f["md5"] for f in json.loads(Path(place(backup_hash)).read_bytes())
            }
            if EVENTS_FILE not in files:
                return []
            events = json.loads(Path(place(files[EVENTS_FILE])).read_bytes())["events"]
    except (DvcException, OSError, ValueError):
        return None
    return [GateEvent(**event) for event in events]


def _file_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
