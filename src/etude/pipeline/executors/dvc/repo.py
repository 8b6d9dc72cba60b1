"""What Etude reads and sets in DVC's own files: the history in dvc.lock, and the remote."""

import json
import logging
import re
from pathlib import Path

from etude.config.settings import PathsSettings
from etude.history.backup import check_up_to_date, dvc_hash, lacks, merge_backup, note_taken
from etude.history.events import GateEvent
from etude.history.folder import EVENTS_FILE, History
from etude.schema.errors import Mismatch
from etude.schema.layout import Project

log = logging.getLogger(__name__)

_NAME = "etude"
_ENTRY = re.compile(r"path: runs/_history\n(?: +\w+: .*\n)*? +md5: (\S+)")


def set_remote(paths: PathsSettings, root: Path) -> None:
    """Makes `paths.root` the remote in .dvc/config: a new clone pulls before Etude's code runs."""
    if not paths.root or not (root / ".dvc").is_dir():
        return
    from dvc.config import Config

    config, url = Config(str(root / ".dvc")), f"{paths.root.rstrip('/')}/dvc"
    default = config["core"].get("remote")
    if config["remote"].get(_NAME, {}).get("url") != url or not default:
        with config.edit("repo") as written:
            written["remote"].setdefault(_NAME, {})["url"] = url
            written["core"]["remote"] = written["core"].get("remote") or _NAME
        log.info("DVC's remote '%s' is now %s. Commit .dvc/config.", _NAME, url)
    if default not in (None, _NAME):
        log.info("DVC's default remote stays '%s'. `dvc push -r %s` uses %s.", default, _NAME, url)


def _locked_hash(root: Path) -> str | None:
    found = _ENTRY.search((root / "dvc.lock").read_text(encoding="utf-8"))
    return found[1] if found else None


def _cached_events(root: Path, backup_hash: str) -> list[GateEvent] | None:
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


def is_in_dvc_lock(project: Project) -> bool:
    lock = project.root / "dvc.lock"
    return lock.exists() and "path: runs/_history\n" in lock.read_text(encoding="utf-8")


def check_history(project: Project) -> None:
    """Merges the history's backup, and refuses a copy that may still lack decisions."""
    merge_backup(History.of(project), project.history_backup)
    check_up_to_date(project)
    if _is_stale(project):
        raise Mismatch(
            "dvc.lock names a runs/_history that this copy has not taken in, and that may hold a "
            "better champion. Run `dvc pull`. To go on without its decisions, delete dvc.lock."
        )


def _is_stale(project: Project) -> bool:
    """Whether dvc.lock names a backup that may have decisions which the history lacks."""
    if not is_in_dvc_lock(project):
        return False
    history, source = History.of(project), project.history_backup
    if not history.events():
        return True
    if (wanted := _locked_hash(project.root)) in (None, *history.local.get("backups", [])):
        return False
    is_here = source.is_dir() and dvc_hash(source) == wanted
    events = History(source).events() if is_here else _cached_events(project.root, str(wanted))
    if events is None or lacks(history, events):
        return True
    note_taken(history, str(wanted))
    return False
