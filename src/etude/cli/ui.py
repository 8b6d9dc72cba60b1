"""`etude ui`"""

import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

from etude.config.compose import compose
from etude.config.settings import TrackingSettings
from etude.schema.errors import InputError
from etude.tracking.location import default_uri, tracking_uri, without_password


def run(project: Path, port: int) -> None:
    has_params = (project / "params.yaml").exists()
    settings = compose(project).settings.tracking if has_params else TrackingSettings()
    uri = tracking_uri(settings, project)
    if urlsplit(uri).scheme in ("http", "https"):
        print(f"MLflow is at {without_password(uri, uri)}")
        return
    if uri == default_uri(project) and not (project / "mlflow.db").exists():
        raise InputError("mlflow.db does not exist yet. Train first, or give --project.")
    command = ["-m", "mlflow", "server", "--host", "127.0.0.1", f"--port={port}", "--workers=1"]
    # In the environment, where a password is not shown to every user of the machine.
    variables = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, [sys.executable, *command], os.environ | variables)
