"""Where the MLflow store is."""

import os
from importlib.metadata import entry_points
from pathlib import Path
from urllib.parse import unquote, urlsplit

from etude.config.environment import home
from etude.config.settings import TrackingSettings

URI_VARIABLE = "MLFLOW_TRACKING_URI"

# Those that have a model registry.
_SCHEMES = ("http", "https", "sqlite", "postgresql", "mysql", "mssql", "databricks")
_SQLITE = "sqlite:///"


def tracking_uri(settings: TrackingSettings, root: Path) -> str:
    uri = settings.uri or os.environ.get(URI_VARIABLE) or default_uri(root)
    if (file := sqlite_file(uri)) and not file.is_absolute():
        return _sqlite_uri(home(root) / file) + "".join(uri.partition("?")[1:])
    return uri


def default_uri(root: Path) -> str:
    return _sqlite_uri(home(root) / "mlflow.db")


def _sqlite_uri(file: Path) -> str:
    return _SQLITE + str(file).replace("%", "%25").replace("?", "%3F")


def sqlite_file(uri: str) -> Path | None:
    path = uri.removeprefix(_SQLITE).partition("?")[0]
    return Path(unquote(path)) if uri.startswith(_SQLITE) else None


def is_server(uri: str) -> bool:
    """Whether it keeps the artifacts and has the UI, as a bare database does not."""
    return urlsplit(uri).scheme in ("http", "https") or uri.startswith("databricks")


def without_password(text: str, uri: str) -> str:
    password = urlsplit(uri).password
    return text.replace(f":{password}@", ":***@") if password else text


def why_unusable(uri: str, *, is_saved: bool) -> str | None:
    """The end of a sentence about the setting. It never shows the URI, which may hold a secret."""
    try:
        parts = urlsplit(uri)
    except ValueError as error:
        return f"is not a URI: {error}."
    if "://" not in uri and uri != "databricks":
        return "needs a scheme, such as http:// or sqlite:///."
    scheme = parts.scheme.partition("+")[0] or uri
    if scheme not in _SCHEMES and scheme not in entry_points(group="mlflow.tracking_store").names:
        return f"has the unknown scheme '{scheme}'. Use one of {', '.join(_SCHEMES)}."
    if scheme in ("http", "https") and not parts.hostname:
        return "names no server."
    if is_saved and parts.password:
        return (
            "holds a password, which would be saved with the run. "
            f"Remove it, and set {URI_VARIABLE} in the environment."
        )
    return None
