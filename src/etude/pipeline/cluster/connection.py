"""Joins the cluster at RAY_ADDRESS, or starts one on this machine that keeps to loopback."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from etude.schema.errors import InputError, PassingFault

_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# Beside what .gitignore names, since a script's folder may have none.
_STAY_HERE = ["/.env", "/.dvc", "/.venv*", "/runs", "/history", "/report", "/mlflow.db*"]


def address() -> str | None:
    return os.environ.get("RAY_ADDRESS") or None


@contextmanager
def connected(root: Path) -> Iterator[Any]:
    """Yields the `ray` module. On a cluster's nodes, the working folder is a copy of `root`."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with TemporaryDirectory() as scratch:
        ray = _join(root) if address() else _start(Path(scratch))
        try:
            yield ray
        finally:
            ray.shutdown()


def _join(root: Path) -> Any:
    import ray

    project = {"working_dir": str(root.resolve()), "excludes": _STAY_HERE}
    try:
        ray.init(address(), runtime_env=project, logging_level="warning")
    except ConnectionError as error:
        raise PassingFault(f"no Ray cluster answers at RAY_ADDRESS, {address()}. {error}") from None
    except (ValueError, RuntimeError, ray.exceptions.RuntimeEnvSetupError) as error:
        ray.shutdown()
        raise InputError(f"Ray at {address()} could not take the project. {error}") from None
    return ray


def _start(scratch: Path) -> Any:
    if "ray" in sys.modules and os.environ.get(_LOOPBACK_ONLY) != "0":
        raise InputError(
            f"Ray was imported before Etude could keep it to loopback. Set {_LOOPBACK_ONLY}=0, or "
            "start a cluster and set RAY_ADDRESS."
        )
    os.environ[_LOOPBACK_ONLY] = "0"
    import ray

    # Unless its home has this file, Ray asks three clouds' metadata addresses where it is.
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    home, os.environ["HOME"] = str(Path.home()), str(scratch)
    try:
        ray.init(
            "local",
            include_dashboard=False,
            runtime_env={"env_vars": {"HOME": home}},
            logging_level="warning",
        )
    finally:
        os.environ["HOME"] = home
    return ray
