"""Mirrors runs and the champion in the trackers. A tracker's failure stops nothing."""

import logging
import shlex
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from filelock import Timeout

from etude.config.plans import TrackPlan
from etude.evaluation.results import read_result
from etude.history.folder import History
from etude.schema.files import read_json, write_json
from etude.schema.layout import Project
from etude.schema.records import Json
from etude.schema.version import VERSION_FILE, Version
from etude.tracking.connection import connect, is_server, sqlite_file, without_password
from etude.tracking.experiment import MlflowExperiment
from etude.tracking.monitors import has, write_to
from etude.tracking.record import RunHeader, RunRecord, VersionRecord, read_records, record_files
from etude.tracking.registry import RegisteredModel, follow, settle
from etude.tracking.run_record import finished_version, run_heading, unfinished_version, whole_run
from etude.tracking.target import TrackingTarget

log = logging.getLogger(__name__)

_IDS_FILE = "mlflow.json"
_LIVE_SECONDS = 60
_REST_SECONDS = 600  # after a live update that failed
_LOCK_SECONDS = 5
_SYNCED_FILE = "synced.json"


def save_record(project: Project) -> None:
    """Keeps the run's record in the history, where `sync` finds it now or any night later."""
    record = whole_run(project, TrackPlan.read(project.plan("track")))
    with (history := History.of(project)).locked():
        file = record.save(history.records)
    write_json(project.report / _IDS_FILE, {"record": file.stem, "run_id": None, "versions": {}})


def follow_alias(project: Project) -> None:
    """Adopts an alias that was moved by hand. What goes wrong is left for `sync` to report."""
    try:
        target = TrackingTarget.of(project)
        history, file = target.history, sqlite_file(target.uri)
        if not (target.has_mlflow and history.events()) or (file and not file.exists()):
            return
        if not follow(history, RegisteredModel(connect(target.uri), target.model_name).alias()):
            with target.writing(_LOCK_SECONDS):
                MlflowSync(project, target).settle_alias()
    except Exception:
        log.debug("MLflow's alias could not be read.", exc_info=True)


def sync(project: Project) -> None:
    """Writes the records that each tracker lacks, and sets the alias."""
    target = TrackingTarget.of(project)
    history = target.history
    for monitor in target.settings.monitors:
        try:
            with target.writing():
                if monitor == "mlflow":
                    _sync_mlflow(project, target)
                else:
                    _sync_monitor(history, monitor)
        except Exception as error:
            target.warn(monitor, error)
            history.invalidate_track()


def _sync_mlflow(project: Project, target: TrackingTarget) -> None:
    (publisher := MlflowSync(project, target)).catch_up()
    target.history.note(unreachable_at=0)
    path = project.report / _IDS_FILE
    ids = read_json(path) if path.exists() else {}
    if ids.get("run_id") or not (run_id := publisher.tracker.find(ids.get("record", ""))):
        return
    write_json(path, ids | {"run_id": run_id, "versions": publisher.tracker.children(run_id)})
    if is_server(uri := target.uri):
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
    target = TrackingTarget.of(project)
    failed_at = target.history.local.get("unreachable_at", 0)
    if not target.has_mlflow or 0 <= time.time() - failed_at < _REST_SECONDS:
        return
    try:
        plan = TrackPlan.read(project.plan("track"))
        with target.writing(_LOCK_SECONDS):
            MlflowSync(project, target).show(run_heading(plan), version(plan))
    except Timeout:
        return  # another process is writing, and `track` makes up for this
    except Exception as error:
        target.warn("mlflow", error)
        target.history.note(unreachable_at=time.time())


class MlflowSync:
    def __init__(self, project: Project, target: TrackingTarget) -> None:
        self._project, self._target, self._history = project, target, target.history
        self._client = connect(target.uri)
        self.tracker = self._tracker(target.settings.experiment)

    @cached_property
    def _registry(self) -> RegisteredModel:
        return RegisteredModel(self._client, self._target.model_name)

    def show(self, run: RunHeader, version: VersionRecord) -> None:
        self.tracker.show(run, version, self._checkpoint)

    def catch_up(self) -> None:
        """What is known to be in this very store costs no request."""
        known = self._history.read(_SYNCED_FILE)
        done = set(known["records"]) if known.get("store") == self.tracker.identity else set()
        files = [file for file in record_files(self._history.records) if file.stem not in done]
        try:
            for file, record in read_records(files):
                if not self._is_deleted(record.experiment):
                    self._write_once(file.stem, record)
                done.add(file.stem)
        finally:
            self._history.update(_SYNCED_FILE, store=self.tracker.identity, records=sorted(done))
        self.settle_alias()

    def settle_alias(self) -> None:
        settle(self._history, self._registry, self._number_of)

    def _write_once(self, name: str, record: RunRecord) -> None:
        if not (tracker := self._tracker(record.experiment)).find(name):
            run_id, children = tracker.write(record, self._checkpoint)
            registry = RegisteredModel(self._client, self._target.in_registry(record.model_name))
            registry.register(record.candidate, children[record.candidate.name])
            tracker.mark(run_id, name)

    def _number_of(self, version_id: str) -> str | None:
        """Registers it again if it was deleted, or if the model has a new name."""
        if number := self._registry.number_of(version_id):
            return number
        for _, record in read_records(reversed(record_files(self._history.records))):
            if (
                candidate := record.candidate
            ).version_id == version_id and not candidate.was_champion:
                is_gone = self._is_deleted(record.experiment)
                tracker = self.tracker if is_gone else self._tracker(record.experiment)
                children = tracker.write(record, self._checkpoint)[1]
                return self._registry.register(candidate, children[candidate.name])
        return None

    def _tracker(self, experiment: str) -> MlflowExperiment:
        return MlflowExperiment(self._client, experiment, self._target.artifacts)

    def _is_deleted(self, experiment: str) -> bool:
        found = self._client.get_experiment_by_name(experiment)
        return bool(found and found.lifecycle_stage != "active")

    def _checkpoint(self, name: str, version_id: str) -> Path | None:
        own = self._project.checkpoint(name)
        if (own / VERSION_FILE).exists() and Version.read(own).id == version_id:
            return own
        return (
            self._history.stored(version_id).checkpoint
            if self._history.has_version(version_id)
            else None
        )
