"""Finds the MLflow store and opens its client, without waiting long for one that is down."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from etude.config.environment import home
from etude.config.settings import TrackingSettings
from etude.schema import errors

URI_VARIABLE = "MLFLOW_TRACKING_URI"
TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
DEFAULT_FILE = "mlflow.db"
# Those that have a model registry.
_SCHEMES = ("http", "https", "sqlite", "postgresql", "mysql", "mssql", "databricks")
_SQLITE = "sqlite:///"
_FIRST_ANSWER_SECONDS = 5
_ENVIRONMENT = {
    # MLflow's own defaults wait for minutes on a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    TIMEOUT_VARIABLE: "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def tracking_uri(settings: TrackingSettings, root: Path) -> str:
    uri = settings.uri or os.environ.get(URI_VARIABLE) or sqlite_uri(home(root) / DEFAULT_FILE)
    if (file := sqlite_file(uri)) and not file.is_absolute():
        return sqlite_uri(home(root) / file) + "".join(uri.partition("?")[1:])
    return uri


def sqlite_uri(file: Path) -> str:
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


def check_uri(uri: str, place: str, *, is_saved: bool) -> None:
    """Refuses a URI that cannot work. No message shows it, since it may hold a secret."""
    try:
        parts = urlsplit(uri)
    except ValueError as error:
        raise errors.Malformed(f"{place} is not a URI: {error}.") from None
    if "://" not in uri and uri != "databricks":
        raise errors.InvalidValue(f"{place} needs a scheme, such as http:// or sqlite:///.")
    scheme = parts.scheme.partition("+")[0] or uri
    if scheme not in _SCHEMES and scheme not in entry_points(group="mlflow.tracking_store").names:
        known = ", ".join(_SCHEMES)
        raise errors.UnknownName(f"{place} has the unknown scheme '{scheme}'. Use one of {known}.")
    if scheme in ("http", "https") and not parts.hostname:
        raise errors.MissingValue(f"{place} names no server.")
    if is_saved and parts.password:
        raise errors.Insecure(
            f"{place} holds a password, which would be saved with the run. "
            f"Remove it, and set {URI_VARIABLE} in the environment."
        )


def unless_missing(get: Callable[[str], Any], name: str) -> Any:
    """What a client's method gets, or None if the store has no such thing."""
    try:
        return get(name)
    except Exception as error:
        if getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def connect(uri: str) -> Any:
    """An `MlflowClient` whose store has just answered."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    if sqlite_file(uri):
        return mlflow.MlflowClient(uri, uri)
    return ping(lambda: mlflow.MlflowClient(uri, uri), _FIRST_ANSWER_SECONDS)


def ping(open_client: Callable[[], Any], seconds: float) -> Any:
    """The client, once its store has answered a small request."""

    def ask() -> Any:
        (client := open_client()).search_experiments(max_results=1)
        return client

    try:
        # In a thread, since a database's driver has no timeout that MLflow could set.
        return in_background(ask).result(seconds)
    except TimeoutError:
        raise errors.ServiceFailed(f"it did not answer within {seconds} seconds") from None


def in_background(work: Callable[[], Any]) -> Future[Any]:
    """Runs it in a thread that, unlike an executor's, does not hold up the process's exit."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
