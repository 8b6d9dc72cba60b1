"""Joins the cluster at RAY_ADDRESS, or starts one on this machine that keeps to loopback."""

import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from etude.config.environment import names_in_env_file
from etude.config.settings import ModelSettings, RunnerSettings
from etude.schema.errors import Inaccessible, Insecure, NotEnoughHardware, Outage
from etude.schema.files import atomic
from etude.schema.records import Json
from etude.schema.variables import note_read, variables_read

# What an actor asks for that takes no CPU of Ray's. One that asks for nothing is placed at random.
A_LITTLE = {"memory": 2**20}

_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# Beside what .gitignore names, since a script's folder may have none.
_STAY_HERE = ["/.env", "/.dvc", "/.venv*", "/runs", "/history", "/report", "/mlflow.db*"]
_PIECE_BYTES = 2**26
# By a file's path in the folder, Ray's references to its pieces.
CheckpointRefs = dict[str, list[Any]]


@dataclass(frozen=True)
class ProjectLocation:
    """What an actor needs of the project."""

    root: Path  # the stage's
    # Here and not in Ray's runtime environment, which it logs and shows.
    variables: dict[str, str] = field(repr=False)
    read: dict[str, str] = field(default_factory=variables_read, repr=False)  # by the settings

    def enter(self, threads: int | None = None) -> Path:
        """Gives the project's folder: the copy that Ray has brought, if it has brought one."""
        os.environ.update({"OMP_NUM_THREADS": str(threads)} if threads else {}, **self.variables)
        note_read(self.read)
        # A node keeps its own, such as HOME.
        os.environ.update(self.read | os.environ)
        if "working_dir" not in sys.modules["ray"].get_runtime_context().runtime_env:
            os.chdir(self.root)
        return Path.cwd()

    def root_of(self, model: ModelSettings) -> Path:
        # A model's folder is seldom in the copy, so the stage's own comes first.
        return self.root if (self.root / model.path).is_dir() else Path.cwd()


def locate_project(root: Path, runners: RunnerSettings) -> ProjectLocation:
    names = {*names_in_env_file(root), *runners.env, "OMP_NUM_THREADS"} - {"CUDA_VISIBLE_DEVICES"}
    variables = {name: os.environ[name] for name in names if name in os.environ}
    return ProjectLocation(root.resolve(), variables)


@contextmanager
def connected(root: Path) -> Iterator[Any]:
    """Yields the `ray` module. A connection that is open already is used, and left open."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        yield ray
        return
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with TemporaryDirectory() as scratch:
        address = os.environ.get("RAY_ADDRESS")
        on_term = signal.getsignal(signal.SIGTERM)
        ray = _join(address, root) if address else _start(Path(scratch))
        # Ray has put its own there, and a stage that is pre-empted must live to save.
        if on_term is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_term)
        try:
            yield ray
        finally:
            ray.shutdown()


def nodes_with(ray: Any, resource: str) -> list[Json]:
    return [n for n in ray.nodes() if n["Alive"] and n["Resources"].get(resource, 0) >= 1]


def gpus_by_node(ray: Any, model: ModelSettings) -> list[int]:
    """The GPU counts of the nodes that have any. With none, the model runs on CPU."""
    nodes = [] if model.device == "cpu" else nodes_with(ray, "GPU")
    if not nodes and model.device.startswith("cuda"):
        raise NotEnoughHardware(f"model.device is {model.device}, but the Ray cluster has no GPU.")
    return [int(node["Resources"]["GPU"]) for node in nodes]


def threads_for(ray: Any, processes_on_a_node: int) -> int:
    cores = min((node["Resources"]["CPU"] for node in nodes_with(ray, "CPU")), default=1)
    return max(1, int(cores) // processes_on_a_node)


def _join(address: str, root: Path) -> Any:
    import ray

    project = {"working_dir": str(root.resolve()), "excludes": _STAY_HERE}
    try:
        ray.init(address, runtime_env=project, logging_level="warning")
    except ConnectionError as error:
        raise Outage(f"no Ray cluster answers at RAY_ADDRESS, {address}. {error}") from None
    except (ValueError, RuntimeError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise Inaccessible(f"Ray at {address} could not take the project. {error}") from None
    return ray


def _start(scratch: Path) -> Any:
    if "ray" in sys.modules and os.environ.get(_LOOPBACK_ONLY) != "0":
        raise Insecure(
            f"Ray was imported before Etude could keep it to loopback. Set {_LOOPBACK_ONLY}=0, or "
            "start a cluster and set RAY_ADDRESS."
        )
    os.environ[_LOOPBACK_ONLY] = "0"
    # Ray would keep one in the home that it starts with, which is not its workers'.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    # Unless its home has this file, Ray asks three clouds' metadata addresses where it is.
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    home, os.environ["HOME"] = str(Path.home()), str(scratch)
    of_workers = {"env_vars": {"HOME": home}}
    try:
        ray.init("local", include_dashboard=False, runtime_env=of_workers, logging_level="warning")
    finally:
        os.environ["HOME"] = home
    return ray


def pack(folder: Path, *parts: str) -> CheckpointRefs:
    """Puts a folder, or only these of its parts, into Ray's object store."""
    import ray

    refs = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        if not parts or path.relative_to(folder).parts[0] in parts:
            with path.open("rb") as file:
                pieces = iter(partial(file.read, _PIECE_BYTES), b"")
                refs[path.relative_to(folder).as_posix()] = [*map(ray.put, pieces)]
    return refs


def unpack(refs: CheckpointRefs, folder: Path) -> Path:
    import ray

    with atomic(folder) as unfinished:
        unfinished.mkdir()
        for name, pieces in refs.items():
            (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
            with (unfinished / name).open("wb") as file:
                file.writelines(map(ray.get, pieces))
    return folder
