"""Writes to MLflow so that writing the same thing again changes nothing."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

_KEY_TAG = "etude.key"
_GROWTH_TAG = "etude.growth"
_FILES_TAG = "etude.version_id"
_ENVIRONMENT = {
    # MLflow's own defaults wait for minutes on a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}

Point = tuple[str, int, float]  # a metric's name, step and value


class Tracker:
    def __init__(self, uri: str, experiment: str, artifacts: Path) -> None:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self._entities = mlflow.entities
        self._client = mlflow.MlflowClient(uri)
        if existing := self._client.get_experiment_by_name(experiment):
            self._experiment_id = existing.experiment_id
        else:
            is_server = urlsplit(uri).scheme in ("http", "https") or uri.startswith("databricks")
            location = None if is_server else artifacts.resolve().as_uri()
            self._experiment_id = self._client.create_experiment(experiment, location)

    def run(
        self,
        key: str,
        name: str,
        params: dict[str, str],
        parent: str | None = None,
        growth: Sequence[str] = ("whole",),
    ) -> str:
        """The id of the run that has this content key, which is started if there is none.

        `growth` names what the run is now, and then the smaller things that it may have grown
        from. A run with the same key that is none of them is another run.
        """
        found = self._client.search_runs([self._experiment_id], f"tags.`{_KEY_TAG}` = '{key}'")
        by_growth = {run.data.tags.get(_GROWTH_TAG): run for run in found}
        run = next((by_growth[size] for size in growth if size in by_growth), None)
        if run is None:
            tags = {_KEY_TAG: key, _GROWTH_TAG: growth[0]}
            tags |= {"mlflow.parentRunId": parent} if parent else {}
            run = self._client.create_run(self._experiment_id, tags=tags, run_name=name)
        elif growth[0] not in by_growth:
            self._client.update_run(run.info.run_id, status="RUNNING")
            self.set_tag(run.info.run_id, _GROWTH_TAG, growth[0])
        if not run.data.params:
            entities = [self._entities.Param(*item) for item in params.items()]
            self._client.log_batch(run.info.run_id, params=entities)
        return str(run.info.run_id)

    def log_metrics(self, run_id: str, points: Iterable[Point]) -> None:
        series: dict[str, dict[int, float]] = defaultdict(dict)
        for name, step, value in points:
            series[name][step] = value
        now = int(time.time() * 1000)
        new = []
        for name, values in series.items():
            history = self._client.get_metric_history(run_id, name)
            logged = {m.step: m.value for m in sorted(history, key=lambda m: m.timestamp)}
            new += [
                self._entities.Metric(name, value, now, step)
                for step, value in values.items()
                if logged.get(step) != value
            ]
        if new:
            self._client.log_batch(run_id, metrics=new)

    def log_checkpoint(self, run_id: str, version_id: str, parts: Iterable[Path]) -> None:
        if self._client.get_run(run_id).data.tags.get(_FILES_TAG) != version_id:
            self.log_files(run_id, "checkpoint", parts)
            self.set_tag(run_id, _FILES_TAG, version_id)

    def log_files(self, run_id: str, folder: str, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.is_dir():
                self._client.log_artifacts(run_id, str(path), f"{folder}/{path.name}")
            else:
                self._client.log_artifact(run_id, str(path), folder)

    def set_tag(self, run_id: str, name: str, value: str) -> None:
        self._client.set_tag(run_id, name, value)

    def finish(self, run_id: str) -> None:
        if self._client.get_run(run_id).info.status != "FINISHED":
            self._client.set_terminated(run_id)
