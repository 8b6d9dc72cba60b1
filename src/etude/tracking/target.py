"""Where a project's runs are tracked."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from etude.config.compose import compose
from etude.config.environment import home
from etude.config.plans import TrackPlan
from etude.config.settings import TrackingSettings
from etude.history.folder import History
from etude.schema.errors import EtudeError
from etude.schema.identity import digest
from etude.schema.layout import Project
from etude.tracking.connection import connect, sqlite_file, tracking_uri, without_password
from etude.tracking.record import read_records, record_files
from etude.tracking.registry import RegisteredModel

log = logging.getLogger(__name__)

_SHARED_NAMES = ("etude", "default")  # of the pipeline's experiment, and of `tune`'s


@dataclass(frozen=True)
class TrackingTarget:
    """A project's trackers: its MLflow store, its model's name there, and the other monitors."""

    settings: TrackingSettings
    folder: Path  # of the default store
    history: History

    @staticmethod
    def of(project: Project) -> "TrackingTarget":
        """The target of the last plan, which may have had overrides, or else of params.yaml."""
        history, plan = History.of(project), project.plan("track")
        has_params = not project.results and (project.root / "params.yaml").exists()
        if plan.exists():
            settings = TrackPlan.read(plan).tracking
        else:
            settings = compose(project.root).settings.tracking if has_params else TrackingSettings()
        # `tune`'s experiments lie side by side, and share one store.
        is_experiment = project.results or (not has_params and plan.exists())
        folder = history.folder.parent
        return TrackingTarget(settings, home(folder.parent) if is_experiment else folder, history)

    @property
    def has_mlflow(self) -> bool:
        return "mlflow" in self.settings.monitors

    @property
    def uri(self) -> str:
        return tracking_uri(self.settings, self.folder)

    @property
    def artifacts(self) -> Path:
        return self.folder / "mlartifacts"

    @property
    def model_name(self) -> str:
        return self.in_registry(self.settings.registered_name)

    def in_registry(self, name: str) -> str:
        """The name to register under. One that nobody chose serves only in an own store."""
        file = sqlite_file(self.uri)
        is_own_store = file is not None and file.resolve().is_relative_to(self.folder.resolve())
        if is_own_store or name not in _SHARED_NAMES or name == self.settings.model_name:
            return name
        return _name_on_shared_store(name, self.uri, self.history)

    @contextmanager
    def writing(self, patience: float = -1) -> Iterator[None]:
        """Locks the trackers, as MLflow has no get-or-create. The history's lock stays free."""
        self.history.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.history.folder / "trackers.lock", timeout=patience):
            yield

    def warn(self, monitor: str, error: Exception) -> None:
        cause: BaseException = error
        # MLflow's message wraps the system's in several others.
        while (inner := cause.__cause__ or cause.__context__) and not isinstance(cause, EtudeError):
            cause = inner
        where = f"MLflow at {self.uri}" if monitor == "mlflow" else monitor
        problem = without_password(str(cause), self.uri).partition("\n")[0].rstrip(".")
        log.warning(
            "Warning: %s was not updated: %.300s. Nothing is lost, and the next `dvc repro` "
            "catches up.",
            without_password(where, self.uri),
            problem or type(cause).__name__,
        )


def _name_on_shared_store(name: str, uri: str, history: History) -> str:
    """The bare name unless it is another project's, and then one that all clones find."""
    known, key = history.local.get("model_names", {}), digest(uri, name)
    if key in known:
        return str(known[key])
    records = [record for _, record in read_records(record_files(history.records))]
    if not records:
        return name  # and nothing to register under it
    client, own = connect(uri), f"{name}-{digest(records[0].ended_at)[:8]}"
    bare = RegisteredModel(client, name)
    is_ours = not bare.exists() or any(bare.has(record.candidate) for record in records)
    if is_ours and not RegisteredModel(client, own).exists():
        own = name
    else:
        log.warning(
            "In MLflow's registry this project is '%s', since '%s' is another's there. Its "
            "champion is models:/%s@champion. To choose a name, set tracking.model_name.",
            *(own, name, own),
        )
    history.note(model_names=known | {key: own})
    return own
