"""Mirrors runs and the champion in the trackers. A tracker's failure stops nothing."""

import logging
import shlex
import time
from collections.abc import Callable
from functools import partial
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
from etude.tracking.monitors import sync_monitor
from etude.tracking.record import RunRecord, VersionRecord, read_records, record_files
from etude.tracking.registry import RegisteredModel, adopt_moved_alias, settle_alias
from etude.tracking.run_record import finished_version, run_header, unfinished_version, whole_run
from etude.tracking.target import TrackingTarget

__fingerprint__ = False  # it only shows what a stage has made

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
        if not adopt_moved_alias(
            history, RegisteredModel(connect(target.uri), target.model_name).alias()
        ):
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
                    sync_monitor(history, monitor)
        except Exception as error:
            target.warn(monitor, error)
            history.invalidate_track()


def _sync_mlflow(project: Project, target: TrackingTarget) -> None:
    (mlflow := MlflowSync(project, target)).write_missing()
    target.history.note(unreachable_at=0)
    path = project.report / _IDS_FILE
    ids = read_json(path) if path.exists() else {}
    if ids.get("run_id") or not (run_id := mlflow.experiment.find(ids.get("record", ""))):
        return
    write_json(path, ids | {"run_id": run_id, "versions": mlflow.experiment.children(run_id)})
    if is_server(uri := target.uri):
        print(f"MLflow has the run at {without_password(uri, uri)}")
    else:
        option = f" --project {shlex.quote(str(project.results))}" if project.results else ""
        print(f"To compare it with other runs, run `etude ui{option}`.")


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
            MlflowSync(project, target).experiment.show(run_header(plan), version(plan))
    except Timeout:
        return  # another process is writing, and `track` makes up for this
    except Exception as error:
        target.warn("mlflow", error)
        target.history.note(unreachable_at=time.time())


class MlflowSync:
    """Brings MLflow up to date with the history: the records that it lacks, and then the alias."""

    def __init__(self, project: Project, target: TrackingTarget) -> None:
        self._project, self._target, self._history = project, target, target.history
        self._client = connect(target.uri)
        self.experiment = self._open(target.settings.experiment)

    def write_missing(self) -> None:
        """Writes the records that the store lacks. What is known to be there costs no request."""
        known, store = self._history.read(_SYNCED_FILE), self.experiment.identity
        done = set(known["records"]) if known.get("store") == store else set()
        files = [file for file in record_files(self._history.records) if file.stem not in done]
        try:
            for file, record in read_records(files):
                if not self._is_deleted(record.experiment):
                    self._write_once(file.stem, record)
                done.add(file.stem)
        finally:
            self._history.update(_SYNCED_FILE, store=store, records=sorted(done))
        self.settle_alias()

    def settle_alias(self) -> None:
        model = RegisteredModel(self._client, self._target.model_name)
        settle_alias(self._history, model, partial(self._number_of, model))

    def _write_once(self, name: str, record: RunRecord) -> None:
        if not (experiment := self._open(record.experiment)).find(name):
            run_id, children = experiment.write(record)
            model = RegisteredModel(self._client, self._target.in_registry(record.model_name))
            model.register(record.candidate, children[record.candidate.name])
            experiment.mark(run_id, name)

    def _number_of(self, model: RegisteredModel, version_id: str) -> str | None:
        """A version's number. It is registered again if it was deleted, or the model renamed."""
        if number := model.number_of(version_id):
            return number
        for _, record in read_records(reversed(record_files(self._history.records))):
            candidate = record.candidate
            if candidate.version_id == version_id and not candidate.was_champion:
                is_gone = self._is_deleted(record.experiment)
                experiment = self.experiment if is_gone else self._open(record.experiment)
                return model.register(candidate, experiment.write(record)[1][candidate.name])
        return None

    def _open(self, experiment: str) -> MlflowExperiment:
        return MlflowExperiment(self._client, experiment, self._target.artifacts, self._checkpoint)

    def _is_deleted(self, experiment: str) -> bool:
        found = self._client.get_experiment_by_name(experiment)
        return bool(found and found.lifecycle_stage != "active")

    def _checkpoint(self, name: str, version_id: str) -> Path | None:
        own, history = self._project.checkpoint(name), self._history
        if (own / VERSION_FILE).exists() and Version.read(own).id == version_id:
            return own
        return history.stored(version_id).checkpoint if history.has_version(version_id) else None
