"""Mirrors runs and the champion in the trackers. A tracker's failure stops nothing."""

import logging
import shlex
import time
from collections.abc import Callable

from filelock import Timeout

from etude.config.plans import TrackPlan
from etude.evaluation.results import read_result
from etude.history.folder import History
from etude.schema.files import read_json, write_json
from etude.schema.layout import Project
from etude.schema.records import Json
from etude.tracking.alias import follow
from etude.tracking.connection import connect
from etude.tracking.destination import Destination
from etude.tracking.location import is_server, sqlite_file, without_password
from etude.tracking.monitors import has, write_to
from etude.tracking.publisher import Publisher
from etude.tracking.record import VersionRecord, read_records, record_files
from etude.tracking.registry import Registry
from etude.tracking.run_record import finished_version, run_heading, unfinished_version, whole_run

log = logging.getLogger(__name__)

_IDS_FILE = "mlflow.json"
_LIVE_SECONDS = 60
_REST_SECONDS = 600  # after a live update that failed
_LOCK_SECONDS = 5


def save_record(project: Project) -> None:
    """Keeps the run's record in the history, where `sync` finds it now or any night later."""
    record = whole_run(project, TrackPlan.read(project.plan("track")))
    with (history := History.of(project)).locked():
        file = record.save(history.records)
    write_json(project.report / _IDS_FILE, {"record": file.stem, "run_id": None, "versions": {}})


def follow_alias(project: Project) -> None:
    """Adopts an alias that was moved by hand. What goes wrong is left for `sync` to report."""
    try:
        destination = Destination.of(project)
        history, file = destination.history, sqlite_file(destination.uri)
        if not (destination.has_mlflow and history.events()) or (file and not file.exists()):
            return
        if not follow(history, Registry(connect(destination.uri), destination.model_name).alias()):
            with destination.writing(_LOCK_SECONDS):
                Publisher(project, destination).settle_alias()
    except Exception:
        log.debug("MLflow's alias could not be read.", exc_info=True)


def sync(project: Project) -> None:
    """Writes the records that each tracker lacks, and sets the alias."""
    destination = Destination.of(project)
    history = destination.history
    for monitor in destination.settings.monitors:
        try:
            with destination.writing():
                if monitor == "mlflow":
                    _sync_mlflow(project, destination)
                else:
                    _sync_monitor(history, monitor)
        except Exception as error:
            destination.warn(monitor, error)
            history.outdate_track()


def _sync_mlflow(project: Project, destination: Destination) -> None:
    (publisher := Publisher(project, destination)).catch_up()
    destination.history.note(unreachable_at=0)
    path = project.report / _IDS_FILE
    ids = read_json(path) if path.exists() else {}
    if ids.get("run_id") or not (run_id := publisher.tracker.find(ids.get("record", ""))):
        return
    write_json(path, ids | {"run_id": run_id, "versions": publisher.tracker.children(run_id)})
    if is_server(uri := destination.uri):
        print(f"MLflow has the run at {without_password(uri, uri)}")
    else:
        option = f" --project {shlex.quote(str(project.results))}" if project.results else ""
        print(f"To compare it with other runs, run `etude ui{option}`.")


def _sync_monitor(history: History, monitor: str) -> None:
    folder = history.folder / "monitors" / monitor
    for file, _ in read_records(f for f in record_files(history.records) if not has(folder, f)):
        write_to(monitor, file, folder)


def show_version(project: Project, name: str) -> None:
    """Shows an evaluated version at once, and not only at the end of the run."""
    _show(project, lambda plan: finished_version(project, plan, name, read_result(project, name)))


def live_steps(project: Project, name: str) -> Callable[[list[Json]], None]:
    """A function that shows a training version's steps, at most once a minute."""
    shown_at = time.monotonic()

    def show(steps: list[Json]) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= _LIVE_SECONDS:
            _show(project, lambda plan: unfinished_version(project, plan, name, steps))
            shown_at = time.monotonic()

    return show


def _show(project: Project, version: Callable[[TrackPlan], VersionRecord]) -> None:
    destination = Destination.of(project)
    failed_at = destination.history.local.get("unreachable_at", 0)
    if not destination.has_mlflow or 0 <= time.time() - failed_at < _REST_SECONDS:
        return
    try:
        plan = TrackPlan.read(project.plan("track"))
        with destination.writing(_LOCK_SECONDS):
            Publisher(project, destination).show(run_heading(plan), version(plan))
    except Timeout:
        return  # another process is writing, and `track` makes up for this
    except Exception as error:
        destination.warn("mlflow", error)
        destination.history.note(unreachable_at=time.time())
