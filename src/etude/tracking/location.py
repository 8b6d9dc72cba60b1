"""Where the MLflow store is."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from etude.config.settings import TrackingSettings

URI_VARIABLE = "MLFLOW_TRACKING_URI"


def home(root: Path) -> Path:
    """The project's folder, also while `dvc exp run --temp` works in a copy that it will delete."""
    original = Path(os.environ.get("DVC_ROOT", root)).resolve()
    return original if root.resolve().is_relative_to(original / ".dvc") else root.resolve()


def tracking_uri(settings: TrackingSettings, root: Path) -> str:
    return settings.uri or os.environ.get(URI_VARIABLE) or default_uri(root)


def default_uri(root: Path) -> str:
    return f"sqlite:///{home(root) / 'mlflow.db'}"


def without_password(text: str, uri: str) -> str:
    password = urlsplit(uri).password
    return text.replace(f":{password}@", ":***@") if password else text
