"""Opens MLflow's client, without waiting long for a store that is down."""

import logging
import os
import threading
from concurrent.futures import Future
from typing import Any

from etude.schema.errors import ServiceFailed
from etude.tracking.location import sqlite_file

_FIRST_ANSWER_SECONDS = 5
_ENVIRONMENT = {
    # MLflow's own defaults wait for minutes on a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def connect(uri: str) -> Any:
    """An `MlflowClient` whose store has just answered."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    if sqlite_file(uri):
        return mlflow.MlflowClient(uri, uri)
    answered: Future[Any] = Future()

    def ask() -> None:
        try:
            (client := mlflow.MlflowClient(uri, uri)).search_experiments(max_results=1)
            answered.set_result(client)
        except Exception as error:
            answered.set_exception(error)

    # In a thread, since a database's driver has no timeout that MLflow could set.
    threading.Thread(target=ask, daemon=True).start()
    try:
        return answered.result(_FIRST_ANSWER_SECONDS)
    except TimeoutError:
        raise ServiceFailed(f"it did not answer within {_FIRST_ANSWER_SECONDS} seconds") from None


def is_missing(error: Exception) -> bool:
    return getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST"
