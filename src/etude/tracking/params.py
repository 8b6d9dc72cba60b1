"""What the trackers are told about a run: its name, and its settings as flat params."""

import importlib.util
import json
import os
import re
from pathlib import Path

from etude.config.compose import Config, ResolvedConfig
from etude.config.plans import TrackPlan
from etude.config.settings import ModelSettings, TrackingSettings
from etude.config.verl.section import engine_settings
from etude.history.folder import History
from etude.schema.errors import NotInstalled
from etude.schema.identity import digest, path_digest
from etude.schema.layout import CHAMPION, START
from etude.schema.records import Json
from etude.schema.resources import PromptTemplate, saved_form
from etude.schema.variables import FROM_ENVIRONMENT, fingerprint
from etude.schema.version import Version
from etude.tracking.connection import URI_VARIABLE, check_uri, sqlite_file, tracking_uri

_NO_PARAMS = ("tracking", "gate", "paths", "max_hours", "max_auxiliary_tokens", "keep")
_TRAFFIC_PARAMS = {"wait_hours", "until", "max_episodes", "max_judged"}


def plan_track(
    config: Config,
    model: ModelSettings,
    resources: dict[str, PromptTemplate],
    history: History,
    start: Path | None,
    hashes: dict[str, str],
    inputs: dict[str, str],
) -> TrackPlan:
    """`hashes` are those of the stage's code, and `inputs` those of the data and the agent."""
    run = config.settings
    start_id = Version.read(start).id if start else "base"
    resolved = {
        "model": model.model_dump(),
        "start_id": start_id,
        # By hash, since MLflow limits the length of a value.
        "resources": {name: digest(saved_form(resource)) for name, resource in resources.items()},
        "hashes": inputs,
    }
    params = _params(config, resolved)
    versions = {
        name: _params(line, resolved) | {"from": line.parent}
        for name, line in config.versions.items()
    }
    key = digest(params, path_digest(start) if start else "base")
    origin = f"from-{start_id[:6]}" if start else Path(model.path).name
    if _has_lost_its_store(run.tracking, history):
        history.invalidate_track()
    given, token = os.environ.get(URI_VARIABLE), history.local.get("track", "")
    uri = fingerprint(URI_VARIABLE, given) if given else digest(None)
    return TrackPlan(
        hashes=hashes | {"uri": uri, "history": token},
        gate=run.gate,
        tracking=run.tracking,
        paths=run.paths,
        run_key=key,
        run_name=f"{run.algorithm.name}-{origin}-{key[:6]}",
        params=params,
        version_params={START: params, **versions},
    )


def _has_lost_its_store(tracking: TrackingSettings, history: History) -> bool:
    file = sqlite_file(tracking_uri(tracking, history.folder.parent))
    is_missing = "mlflow" in tracking.monitors and file is not None and not file.exists()
    return is_missing and history.records.exists()


def check_tracking(config: Config) -> None:
    tracking = config.settings.tracking
    uri = tracking.uri or os.environ.get(URI_VARIABLE)
    written = tracking.reference("uri") or tracking.uri or ""
    is_saved = bool(re.search(r"://[^/@$]*:[^/@$]+@", written)) or written == uri
    if uri:
        place = f"{config.place('tracking', 'uri')}: tracking.uri" if tracking.uri else URI_VARIABLE
        check_uri(uri, place, is_saved=is_saved)
    for monitor in tracking.monitors:
        # A folder of logs with the library's name is found too, but has no origin.
        if not ((found := importlib.util.find_spec(monitor)) and found.origin):
            raise NotInstalled(
                f"{config.place('tracking', 'monitors')}: tracking.monitors names {monitor}, "
                f"which is not installed. Install Etude's `{monitor}` extra."
            )


def _params(scope: ResolvedConfig, resolved: Json) -> dict[str, str]:
    values = scope.settings.without_limits(*_NO_PARAMS, "traffic")
    if scope.settings.task.is_traffic:
        values["traffic"] = scope.settings.traffic.model_dump(include=_TRAFFIC_PARAMS)
    baseline = scope.settings.evaluate.baseline
    values["evaluate"]["baseline"] = baseline.model if baseline else CHAMPION
    values["verl"] = engine_settings(scope.verl, scope.settings)
    flat = _flatten(values | resolved)
    # The params hold references, so this is what tells runs with other values apart.
    lists = [flat.pop(key) for key in sorted(flat) if key.rpartition(".")[2] == FROM_ENVIRONMENT]
    return flat | ({"hashes.environment": digest(lists)} if lists else {})


def _flatten(values: Json, prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in values.items():
        # These have the user's own keys, and MLflow limits the characters of a key.
        if isinstance(value, dict) and key not in ("fields", "reads", "options"):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value if isinstance(value, str) else json.dumps(value)
    return flat
