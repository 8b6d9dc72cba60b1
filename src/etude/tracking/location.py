"""Where the MLflow store is."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from etude.config.environment import home
from etude.config.settings import TrackingSettings

URI_VARIABLE = "MLFLOW_TRACKING_URI"


def tracking_uri(settings: TrackingSettings, root: Path) -> str:
    return settings.uri or os.environ.get(URI_VARIABLE) or default_uri(root)


def default_uri(root: Path) -> str:
    return f"sqlite:///{home(root) / 'mlflow.db'}"


def without_password(text: str, uri: str) -> str:
    password = urlsplit(uri).password
    return text.replace(f":{password}@", ":***@") if password else text
