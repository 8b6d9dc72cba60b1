"""`etude export`: writes a version's weights, prompt or training conversations."""

import math
from pathlib import Path

from etude.export.checkpoints import CheckpointExporter
from etude.export.conversations import export_preferences, export_sft
from etude.export.destination import check_is_new
from etude.history.lookup import default_version, open_project
from etude.schema.errors import Conflict


def run(
    what: str,
    out: Path,
    version: str | None,
    project: Path,
    min_reward: float | None,
    resource: str | None,
    format: str | None,
    converter: Path | None,
) -> None:
    if format and what != "merged":
        raise Conflict("--format gguf holds the merged model, and is not for anything else.")
    if converter is not None and not format:
        raise Conflict("--converter is for --format gguf.")
    if min_reward is not None and (what not in ("sft", "preferences") or math.isnan(min_reward)):
        raise Conflict("--min-reward is a number, for `sft` and `preferences`.")
    if resource is not None and what != "prompt":
        raise Conflict("--resource is for `prompt`.")
    check_is_new(out)
    files = open_project(project)
    name = default_version(files) if version is None else version
    match format or what:
        case "adapter":
            CheckpointExporter(files, name).adapter(out)
        case "merged":
            CheckpointExporter(files, name).merged(out)
        case "gguf":
            CheckpointExporter(files, name).gguf(out, converter)
        case "prompt":
            CheckpointExporter(files, name).prompt(out, resource)
        case "sft":
            export_sft(files, name, out, min_reward)
        case "preferences":
            export_preferences(files, name, out, min_reward)
