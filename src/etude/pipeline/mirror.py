"""Mirrors the run's files in MLflow: from the files, because a DVC cache hit runs no code."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from urllib.parse import urlsplit

from etude.config.environment import home
from etude.pipeline.results import read_result
from etude.pipeline.track_plan import TrackPlan
from etude.schema.errors import EtudeError
from etude.schema.files import read_json, write_json
from etude.schema.identity import digest, file_digest
from etude.schema.layout import METRICS_FILE, SAMPLES_FILE, START, SUMMARY_FILE, Project
from etude.schema.records import Json
from etude.schema.version import OPTIMIZER_FILE, Version
from etude.tracking.location import tracking_uri, without_password
from etude.tracking.tracker import Point, Tracker

log = logging.getLogger(__name__)

_LIVE_SECONDS = 60


def save_record(project: Project) -> None:
    """Keeps the run's record in the history."""


def follow_alias(project: Project) -> None:
    """Adopts an alias that was moved by hand."""


def sync(project: Project) -> None:
    if not _is_tracked(project):
        write_json(project.report / "mlflow.json", {"run_id": None, "versions": {}})
        return
    with _mirror(project) as mirror:
        runs = {name: mirror.version(name) for name in mirror.plan.version_params}
        mirror.report()
    write_json(project.report / "mlflow.json", {"run_id": mirror.run_id, "versions": runs})
    if urlsplit(mirror.uri).scheme in ("http", "https"):
        print(f"MLflow has the run at {without_password(mirror.uri, mirror.uri)}")
    else:
        command = f"etude ui --project {_home(project)}" if project.results else "etude ui"
        print(f"To open MLflow, run `{command}` and visit http://127.0.0.1:5000")


def show_version(project: Project, name: str) -> None:
    """Shows an evaluated version at once, and not only at the end of the run."""
    _try(project, lambda mirror: mirror.version(name))


def live_steps(project: Project, name: str) -> Callable[[list[Json]], None]:
    """A function that shows a training version's steps, at most once a minute."""
    shown_at = time.monotonic()

    def show(steps: list[Json]) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= _LIVE_SECONDS:
            _try(project, lambda mirror: mirror.steps(name, steps))
            shown_at = time.monotonic()

    return show


class _Mirror:
    def __init__(self, project: Project, plan: TrackPlan, uri: str) -> None:
        self._project, self.plan, self.uri = project, plan, uri
        self._tracker = Tracker(uri, plan.tracking.experiment, _home(project) / "mlartifacts")
        # A new line under `versions` extends the run; any other edit makes another one.
        growth = list(accumulate(plan.version_params.items(), digest, initial=""))[::-1]
        self.run_id = self._tracker.run(plan.run_key, plan.run_name, plan.params, growth=growth)

    def steps(self, name: str, steps: list[Json]) -> str:
        params = self.plan.version_params[name]
        key = digest(self.run_id, name, params, self._inputs(name))
        run_id = self._tracker.run(key, name, params, parent=self.run_id)
        points = [point for step in steps for point in _points("train", step["step"], step)]
        self._tracker.log_metrics(run_id, points)
        return run_id

    def version(self, name: str) -> str:
        result = read_result(self._project, name)
        run_id, step = self.steps(name, result.steps), result.version.step
        points = list(_points("val", step, result.validation))
        if name != START:
            ledger = {"requested": result.requested, "trained": result.trained}
            points += _points("rollouts", step, {**ledger, "left_out": result.left_out})
            points += _points("train", step, {"reward": result.train_reward})
        self._tracker.log_metrics(run_id, points)
        number = list(self.plan.version_params).index(name)
        reward = {"reward": result.validation.get("reward")}
        self._tracker.log_metrics(self.run_id, _points("val", number, reward))
        parts = [p for p in self._project.checkpoint(name).iterdir() if p.name != OPTIMIZER_FILE]
        self._tracker.log_checkpoint(run_id, result.version.id, parts)
        self._tracker.finish(run_id)
        return run_id

    def report(self) -> None:
        report = self._project.report
        verdict = read_json(report / METRICS_FILE)
        self._tracker.log_metrics(self.run_id, _points("test", 0, verdict))
        self._tracker.set_tag(self.run_id, "etude.best", verdict["best"])
        self._tracker.log_files(
            self.run_id, "report", [report / METRICS_FILE, report / SUMMARY_FILE]
        )
        self._tracker.finish(self.run_id)

    def _inputs(self, name: str) -> list[str]:
        """What the version is made from, which is known before its training ends."""
        if name == START:
            return [Version.read(self._project.checkpoint(START)).id]
        parent = self._project.checkpoint(self.plan.version_params[name]["from"])
        return [Version.read(parent).id, file_digest(self._project.samples(name) / SAMPLES_FILE)]


def _points(prefix: str, step: int, values: Json) -> Iterator[Point]:
    for key, value in values.items():
        name = f"{prefix}/" + re.sub(r"[^\w-]", "_", key)
        if isinstance(value, dict):
            yield from _points(name, step, value)
        elif isinstance(value, int | float) and key not in ("step", "round"):
            yield name, step, float(value)


def _home(project: Project) -> Path:
    """Experiments that lie side by side share one store."""
    return home(project.results.parent if project.results else project.root)


def _is_tracked(project: Project) -> bool:
    return "mlflow" in TrackPlan.read(project.plan("track")).tracking.monitors


@contextmanager
def _mirror(project: Project) -> Iterator[_Mirror]:
    plan = TrackPlan.read(project.plan("track"))
    uri = tracking_uri(plan.tracking, _home(project))
    try:
        yield _Mirror(project, plan, uri)
    except EtudeError:
        raise
    except Exception as error:
        message = (
            f"MLflow at {uri} was not updated: {error!s:.300}\n"
            "The run's files are safe, and the next `dvc repro` catches up."
        )
        raise EtudeError(without_password(message, uri)) from error


def _try(project: Project, update: Callable[[_Mirror], object]) -> None:
    """Training goes on while MLflow is down."""
    if not _is_tracked(project):
        return
    try:
        with _mirror(project) as mirror:
            update(mirror)
    except EtudeError as error:
        log.warning("Warning: %s", error)
