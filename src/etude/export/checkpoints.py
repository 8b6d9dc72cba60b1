"""Exports what a version's checkpoint holds: its adapter, its whole model, or a prompt."""

import json
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from etude.chat.stopping import GENERATION_FILE, save_stop_ids, stop_ids
from etude.chat.template import ChatTemplate
from etude.config.plans import EvaluatePlan
from etude.config.settings import ModelSettings
from etude.engines.hub import model_folder, pin
from etude.engines.registry import sampler_of
from etude.export.destination import new
from etude.export.generation import save_decoding
from etude.history.card import VersionCard
from etude.history.lookup import check_version, find_stored
from etude.schema.errors import (
    Ambiguous,
    EtudeError,
    Mismatch,
    NotFound,
    NotInstalled,
    UnknownName,
    Unsupported,
    suggest,
)
from etude.schema.layout import Project
from etude.schema.resources import PromptTemplate, read_resources, write_resources
from etude.schema.sampling import Decoding
from etude.schema.version import (
    ADAPTER_FOLDER,
    MEMORY_FILE,
    MODEL_FOLDER,
    RESOURCES_FILE,
    Version,
    is_intact,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Source:
    name: str
    checkpoint: Path
    model: ModelSettings
    is_hosted: bool
    decoding: Decoding  # as it was evaluated
    with_tips: bool


def export_adapter(project: Project, name: str, out: Path) -> None:
    source = _with_weights(project, name)
    if not (adapter := source.checkpoint / ADAPTER_FOLDER).is_dir():
        raise Unsupported(
            f"{name} has full weights (model.lora is null), so no adapter. Export `merged`."
        )
    with new(out) as partial:
        # Without permissions: DVC's files and the champion's are read-only.
        partial.mkdir()
        for file in adapter.iterdir():
            shutil.copyfile(file, partial / file.name)
        _name_revision(source.model, partial / "adapter_config.json")
        try:
            base = model_folder(source.model, project.root, with_weights=False)
            _add_usage(source, base, partial)
        except (ImportError, EtudeError) as error:
            # The adapter is whole without them, and this machine need not be able to run it.
            log.warning("Warning: the base's end tokens and template were not checked: %s", error)
            save_decoding(source.decoding, None, partial)
        _add_prompts(source, partial)
    log.info("Wrote the adapter of %s to %s. Its base model is %s.", name, out, source.model.path)
    log.info("To decode as it was scored, generate with the adapter's %s.", GENERATION_FILE)
    _comment_on(source)


def export_merged(project: Project, name: str, out: Path) -> None:
    source = _with_weights(project, name)
    if pin(source.model, project.root).revision != source.model.revision:
        raise Mismatch(
            f"{name} was trained from {source.model.path}, whose files have changed since. Put "
            "them back."
        )
    try:
        from etude.engines.embedded.merge import save_merged
    except ImportError as error:
        raise NotInstalled(
            f"merging needs Etude's `embedded` extra ({error}). Install it."
        ) from None
    with new(out) as partial:
        gaps = save_merged(source.model, project.root, source.checkpoint, partial)
        _add_usage(source, partial, partial)
        _add_prompts(source, partial)
    log.info(
        "Wrote %s to %s. Its log-probabilities are %.2g from the checkpoint's, and %.2g from the "
        "base model's.",
        *(name, out, gaps.from_checkpoint, gaps.from_base),
    )
    _comment_on(source)


def export_prompt(project: Project, name: str, out: Path, resource: str | None) -> None:
    templates = _templates(_find(project, name))
    if not templates:
        raise NotFound(
            f"{name} has no prompt template. Only one under `resources` is part of a version."
        )
    if resource is None and len(templates) > 1:
        raise Ambiguous(f"{name} has the templates {', '.join(templates)}. Give --resource one.")
    resource = next(iter(templates)) if resource is None else resource
    if resource not in templates:
        raise UnknownName(f"{name} has no template '{resource}'. {suggest(resource, templates)}")
    prompt = templates[resource]
    with new(out) as partial:
        # A template's file loses its last line break when it is read.
        partial.write_text(prompt.template + "\n", encoding="utf-8", errors="replace")
    log.info("Wrote '%s' of %s to %s. Its engine is %s.", resource, name, out, prompt.engine)


def _find(project: Project, name: str) -> _Source:
    scored: VersionCard | EvaluatePlan
    if held := find_stored(project, name):
        scored, checkpoint = held.card, held.verified()
    else:
        scored = EvaluatePlan.read(project.plan("evaluate"))
        checkpoint = check_version(project, name, scored.model)
    is_hosted, decoding = not sampler_of(scored.sampler).loads_weights, scored.decoding.decoding
    return _Source(name, checkpoint, scored.model, is_hosted, decoding, scored.with_tips)


def _with_weights(project: Project, name: str) -> _Source:
    source = _find(project, name)
    has_own = any((source.checkpoint / part).is_dir() for part in (ADAPTER_FOLDER, MODEL_FOLDER))
    if not is_intact(source.checkpoint):
        raise Mismatch(
            f"the weights in {source.checkpoint} have changed since they were saved. Restore "
            "them with `dvc checkout`, or train again."
        )
    if source.is_hosted and not has_own:
        raise Unsupported(
            f"{name} runs on the endpoint's {source.model.path}, whose weights Etude does not "
            "have. Export `prompt`, `sft` or `preferences`."
        )
    return source


def _name_revision(model: ModelSettings, config: Path) -> None:
    """Names the base model's commit in the export. A local folder has none."""
    if re.fullmatch("[0-9a-f]{40}", model.revision or ""):
        settings = json.loads(config.read_bytes()) | {"revision": model.revision}
        config.write_text(json.dumps(settings, indent=2, sort_keys=True), encoding="utf-8")


def _add_usage(source: _Source, model: Path, out: Path) -> None:
    """Adds how it was prompted, decoded and stopped, where `model`'s files say otherwise."""
    from etude.export.chat_template import TEMPLATE_FILE, as_trained

    chat = ChatTemplate(model)
    ends = stop_ids(model, chat.tokenizer)
    save_decoding(source.decoding, model, out)
    save_stop_ids(out, ends)
    if (template := as_trained(chat, source.model)) is None:
        log.warning(
            "Warning: no chat template could be made that shows tools and `enable_thinking` as "
            "%s saw them in training. If the agent uses those, run it with `etude serve`.",
            source.name,
        )
    elif template != chat.source:
        (out / TEMPLATE_FILE).write_text(template, encoding="utf-8")
        log.info("Its %s writes prompts as in training. The base model's does not.", TEMPLATE_FILE)


def _add_prompts(source: _Source, out: Path) -> None:
    write_resources(out, _templates(source))
    if source.with_tips and (memory := source.checkpoint / MEMORY_FILE).is_file():
        shutil.copyfile(memory, out / MEMORY_FILE)
        log.warning(
            "Warning: %s was scored with the tips in %s, which only `etude serve` adds to prompts.",
            *(source.name, MEMORY_FILE),
        )


def _templates(source: _Source) -> dict[str, PromptTemplate]:
    resources = read_resources(source.checkpoint)
    return {key: value for key, value in resources.items() if isinstance(value, PromptTemplate)}


def _comment_on(source: _Source) -> None:
    if not Version.read(source.checkpoint).step:
        log.warning("Warning: %s has had no training step, so this is the base model.", source.name)
    if _templates(source):
        log.info("It was scored with the prompt templates in its %s.", RESOURCES_FILE)
