"""What surrounds a stage when it runs as a process."""

import gc
import importlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from etude.config.environment import load_env_file
from etude.pipeline.work import exclusive
from etude.schema.errors import EtudeError, OutOfBudget
from etude.schema.layout import Project

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def run_stage(stage: str, *arguments: str) -> None:
    """Runs a stage of the project in the current folder; the per-version ones take its name."""
    # Importing torch and Transformers makes millions of lasting objects. Searching them for
    # cycles, as often as Python does by default and again at exit, takes seconds.
    gc.set_threshold(200_000)
    # Python searches the script's folder first, where evaluate.py hides the package `evaluate`.
    if Path(sys.path[0]).name == "stages":
        del sys.path[0]
    project = Project()
    with user_facing(), exclusive(project):
        try:
            _call(project, stage, *arguments)
        except OutOfBudget as reason:
            _gate_what_exists(project, arguments[0], reason)
    gc.freeze()


def _call(project: Project, stage: str, *arguments: str) -> None:
    getattr(importlib.import_module(f"etude.pipeline.{stage}"), stage)(project, *arguments)


def _gate_what_exists(project: Project, version: str, reason: OutOfBudget) -> NoReturn:
    """The stage must still fail, or DVC would take it for done."""
    _call(project, "shorten", version, str(reason))
    _call(project, "report")
    _call(project, "track")
    raise OutOfBudget(f"{reason} What was finished is gated, and the same command goes on.")


@contextmanager
def user_facing() -> Iterator[None]:
    """Exits on a known failure with one message."""
    try:
        with surroundings():
            yield
    except EtudeError as error:
        print(f"etude: {error}", file=sys.stderr)
        raise SystemExit(error.exit_status) from None
    except KeyboardInterrupt:
        print("\netude: interrupted. The same command continues from here.", file=sys.stderr)
        raise SystemExit(130) from None


@contextmanager
def surroundings() -> Iterator[None]:
    """Loads .env, turns telemetry off, and shows Etude's log."""
    load_env_file(Path())
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    log = logging.getLogger("etude")
    handler = logging.StreamHandler()
    # Where the program has set logging up, each line would appear twice.
    if not logging.root.handlers:
        log.addHandler(handler)
    log.setLevel(log.level or logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
