"""Everything that can be checked without loading a model."""

import importlib.util
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from etude.config.compose import Config
from etude.config.references import resolve_function
from etude.config.settings import ModelSettings
from etude.engines.hub import pin
from etude.rollouts.agent import wanted_arguments
from etude.schema.errors import InputError
from etude.schema.layout import Project
from etude.schema.version import ADAPTER_FOLDER, MODEL_FOLDER, VERSION_FILE, Version
from etude.tracking.location import URI_VARIABLE


@contextmanager
def blamed_on(config: Config, *key: str) -> Iterator[None]:
    """Starts an input error's message with the place of the setting behind it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{config.place(*key)}: {error}") from error


def check_task(config: Config, root: Path) -> None:
    task = config.settings.task
    with blamed_on(config, "task", "agent"):
        wanted_arguments(resolve_function(task.agent, root))
    with blamed_on(config, "task", "deps"):
        for dependency in task.deps:
            if not (root / dependency).exists():
                raise InputError(f"task.deps names {dependency}, which does not exist.")


def check_model(config: Config, root: Path) -> ModelSettings:
    """The model's settings with its revision pinned."""
    with blamed_on(config, "model"):
        if not all(map(importlib.util.find_spec, ("torch", "transformers", "peft"))):
            raise InputError("running a model here needs Etude's `embedded` extra. Install it.")
        return pin(config.settings.model, root)


def check_start(config: Config, model: ModelSettings, project: Project) -> Path | None:
    """The checkpoint that v0 is, or None for the base model."""
    start = config.settings.start
    if start == "base":
        return None
    checkpoint = project.root / Path(start).expanduser()
    with blamed_on(config, "start"):
        if start == "champion":
            raise InputError("this project has no champion. Use `base`, or a checkpoint's path.")
        if not (checkpoint / VERSION_FILE).is_file():
            raise InputError(f"{start} has no {VERSION_FILE}. Use `base`, or a checkpoint's path.")
        if checkpoint.resolve().is_relative_to(project.runs.resolve()):
            raise InputError(f"this run would overwrite {start}. Copy it out of runs/ first.")
        version = Version.read(checkpoint)
        if version.base_revision != model.revision:
            raise InputError(
                f"{start} was trained from {version.base_model} at {version.base_revision}, but "
                f"the model is {model.path} at {model.revision}. Make them the same."
            )
        _check_same_kind_of_weights(checkpoint, model)
    return checkpoint


def _check_same_kind_of_weights(checkpoint: Path, model: ModelSettings) -> None:
    adapter = checkpoint / ADAPTER_FOLDER / "adapter_config.json"
    if adapter.is_file():
        config = json.loads(adapter.read_bytes())
        rank, alpha = config["r"], config["lora_alpha"]
        if model.lora is None or (model.lora.rank, model.lora.alpha) != (rank, alpha):
            raise InputError(
                f"{checkpoint} is an adapter. Set model.lora to {{rank: {rank}, alpha: {alpha}}}."
            )
    elif model.lora is not None and (checkpoint / MODEL_FOLDER).is_dir():
        raise InputError(f"{checkpoint} holds full weights. Set model.lora to null.")


def check_tracking(config: Config) -> None:
    uri = config.settings.tracking.uri
    if uri is None:
        return
    with blamed_on(config, "tracking", "uri"):
        if "://" not in uri and not uri.startswith("databricks"):
            raise InputError(f"tracking.uri needs a scheme, such as http:// or sqlite:///: {uri}")
        try:
            password = urlsplit(uri).password
        except ValueError as error:
            raise InputError(f"tracking.uri is not a URI: {error}.") from None
        if password:
            raise InputError(
                "tracking.uri holds a password, which would be saved with the run. "
                f"Remove it, and set {URI_VARIABLE} in the environment."
            )
