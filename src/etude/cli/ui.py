"""`etude ui`: serves the MLflow UI for this project."""

import os
import subprocess
import sys
import time
import webbrowser
from contextlib import suppress
from pathlib import Path

import httpx2

from etude.config.environment import DEFAULT_HOST
from etude.history.backup import merge_backup
from etude.history.folder import History
from etude.schema.errors import Conflict, NotFound, ProcessFailed
from etude.schema.layout import Project
from etude.tracking.connection import connect, is_server, sqlite_file, without_password
from etude.tracking.mirror import TrackingTarget, sync
from etude.utils.http import address_of, listening
from etude.utils.processes import child_process, how_it_ended, until_stopped


def run(project: Path, port: int) -> None:
    target = TrackingTarget.of(files := Project(project))
    if not target.has_mlflow:
        raise Conflict("tracking.monitors has no `mlflow`. Add it, and run `dvc repro`.")
    if is_server(uri := target.uri):
        _rebuild(files)
        _announce(without_password(uri, uri) + _experiment_page(target))
        return
    with listening(DEFAULT_HOST, port) as reserved:
        address, port = address_of(reserved), reserved.getsockname()[1]
        _rebuild(files)
    if (file := sqlite_file(uri)) and not file.exists():
        raise NotFound(
            f"{project.resolve()} has no run to show. Train first, run `dvc pull` in a new clone, "
            "or give --project."
        )
    _serve(target, port, address)


def _rebuild(project: Project) -> None:
    """Fills the store from the history, or from each of the `tune` experiments in the folder."""
    plans = sorted(project.root.glob("*/runs/plan/track.json"))
    has_params = (project.root / "params.yaml").exists()
    for each in [project, *(Project(plan.parents[2]) for plan in plans if not has_params)]:
        merge_backup(history := History.of(each), each.history_backup)
        if history.records.exists():
            sync(each)


def _experiment_page(target: TrackingTarget) -> str:
    """The path of the experiment's page, or of the front page if it cannot be found."""
    with suppress(Exception):
        client = connect(target.uri)
        if experiment := client.get_experiment_by_name(target.settings.experiment):
            return f"/#/experiments/{experiment.experiment_id}/runs"
    return ""


def _serve(target: TrackingTarget, port: int, address: str) -> None:
    command = [sys.executable, "-m", "mlflow", "server", f"--host={DEFAULT_HOST}", f"--port={port}"]
    command += ["--workers=1", "--uvicorn-opts=--log-level=warning"]
    command += [f"--artifacts-destination={target.artifacts}"]
    variables = {
        # In the environment, where a password is not shown to every user of the machine.
        "MLFLOW_BACKEND_STORE_URI": target.uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_LOGGING_LEVEL": "WARNING",
    }
    options = {"env": os.environ | variables, "stdin": subprocess.DEVNULL}
    with until_stopped(), child_process(command, **options) as server:
        url = address + _experiment_page(target)
        while server.poll() is None and not _is_up(address):
            time.sleep(0.2)
        if server.poll() is None:
            _announce(url)
        raise ProcessFailed(f"MLflow's server {how_it_ended(server.wait())}.")


def _is_up(address: str) -> bool:
    with suppress(httpx2.HTTPError):
        return httpx2.get(f"{address}/health", trust_env=False).is_success
    return False


def _announce(url: str) -> None:
    print(f"MLflow is at {url}", flush=True)
    # Without a display, Python would start a text browser in this terminal.
    has_display = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ)
    if has_display and sys.stdout.isatty() and url.startswith("http") and "***" not in url:
        webbrowser.open(url)
