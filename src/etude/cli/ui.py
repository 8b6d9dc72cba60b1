"""`etude ui`"""

import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

from etude.config.compose import compose
from etude.schema.errors import InputError
from etude.tracking.location import default_uri, tracking_uri, without_password


def run(port: int) -> None:
    root = Path()
    uri = tracking_uri(compose(root).settings.tracking, root)
    if urlsplit(uri).scheme in ("http", "https"):
        print(f"MLflow is at {without_password(uri, uri)}")
        return
    if uri == default_uri(root) and not (root / "mlflow.db").exists():
        raise InputError("mlflow.db does not exist yet. Run `dvc repro` first.")
    command = ["-m", "mlflow", "server", "--host", "127.0.0.1", f"--port={port}", "--workers=1"]
    # In the environment, where a password is not shown to every user of the machine.
    settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, [sys.executable, *command], os.environ | settings)
