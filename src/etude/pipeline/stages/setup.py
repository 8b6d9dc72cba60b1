"""Makes v0, and tries the model before any long work relies on it."""

import logging
from pathlib import Path

from etude.chat.renderer import Refused, Renderer
from etude.config.plans import SetupPlan
from etude.config.sent import sent_to
from etude.engines.hub import download
from etude.engines.openai.probe import probe, probe_for_training
from etude.engines.vllm.checks import check_server
from etude.history.events import promotions
from etude.history.folder import History
from etude.history.lookup import find_start
from etude.history.splits import provenance_of
from etude.schema.errors import Damaged, InvalidValue, explain_out_of_memory
from etude.schema.files import atomic, copy, unreadable
from etude.schema.identity import derive_seed, digest
from etude.schema.layout import START, Project
from etude.schema.resources import read_resources, saved_form, write_resources
from etude.schema.version import Version, has_lost_optimizer, is_intact, seal

log = logging.getLogger(__name__)


def setup(project: Project) -> None:
    plan = SetupPlan.read(project.plan("setup"))
    start = find_start(plan.start, project) if plan.start else None
    origin = Version("", None, "", plan.model.path, str(plan.model.revision), step=0, cursor=0)
    with atomic(project.checkpoint(START)) as checkpoint:
        if start:
            origin = Version.read(start)
            if not is_intact(start):
                raise unreadable(start, "it was changed after it was saved", "Start from another.")
            copy(start, checkpoint)
            if has_lost_optimizer(start):
                log.warning("Warning: %s has no optimizer state, so Adam starts anew.", plan.start)
        checkpoint.mkdir(exist_ok=True)
        if plan.baseline:
            probe(plan.baseline, sent_to(plan.baseline, plan.sent), role="evaluate.baseline")
        for role, adviser in plan.advisers.items():
            probe(adviser, sent_to(adviser, plan.sent), role=role)
        if plan.endpoint:
            probe(plan.endpoint, sent_to(plan.endpoint, plan.sent))
        else:
            _try_model(plan, project.root, start, checkpoint)
        provenance = provenance_of(history := History.of(project), start)
        if not provenance.is_whole:
            log.warning(
                "Warning: %s does not say what it was trained on, so no task that this project has "
                "had for training is held out. If it is from elsewhere, give a data.test_path.",
                plan.start,
            )
        given = {name: digest(saved_form(template)) for name, template in plan.resources.items()}
        before = provenance.templates or _first_templates(history)
        inherited = read_resources(checkpoint)
        for name in sorted(inherited.keys() & given.keys()):
            if not before and inherited[name] != plan.resources[name]:
                log.warning("Warning: %s has its own '%s', which is used.", plan.start, name)
            elif before and before.get(name) != given[name]:
                log.info("'%s' was edited, and takes the place of %s's.", name, plan.start)
                del inherited[name]
        write_resources(checkpoint, plan.resources | inherited)
        provenance.model_copy(update={"templates": provenance.templates | given}).write(checkpoint)
        seal(
            checkpoint,
            base_model=origin.base_model,
            base_revision=origin.base_revision,
            parent=origin.parent,
            step=origin.step,
            cursor=origin.cursor,
        )


def _first_templates(history: History) -> dict[str, str]:
    """Those of the v0 that the first champion came from, for a start that does not say its own."""
    origin = next((event.detail["origin"] for event in promotions(history.events())), None)
    found = (
        read_resources(history.stored(origin).checkpoint)
        if origin and history.has_version(origin)
        else {}
    )
    return {name: digest(saved_form(template)) for name, template in found.items()}


def _try_model(plan: SetupPlan, root: Path, start: Path | None, checkpoint: Path) -> None:
    """Leaves a new adapter in `checkpoint`, if the run needs one."""
    from etude.chat.template import ChatTemplate
    from etude.engines.embedded.weights import save_new_adapter

    for server in plan.vllm_servers:
        check_server(plan.model, server, root)
    folder = download(plan.model, root)
    chat = ChatTemplate(folder)
    try:
        Renderer(chat, plan.model.tool_format).thinking_flags(plan.model.enable_thinking)
    except Refused as error:
        raise InvalidValue(f"model.enable_thinking: {error}") from None
    for endpoint in plan.training_endpoints:
        probe_for_training(endpoint, chat.tokenizer.decode, sent_to(endpoint, plan.sent))
    if plan.embedded_sampler or plan.embedded_trainer:
        _try_embedded_engine(plan, root, start)
    if plan.model.lora and not start:
        save_new_adapter(plan.model, folder, derive_seed(plan.seed, "adapter"), checkpoint)


def _try_embedded_engine(plan: SetupPlan, root: Path, start: Path | None) -> None:
    from etude.engines.embedded.attention import why_tree_unsupported
    from etude.engines.embedded.tree_decoder import cache_capacity
    from etude.engines.embedded.weights import LOADING_HINT, load_weights

    model = load_weights(plan.model, root, start).model
    if start and not all(weight.isfinite().all() for weight in model.parameters()):
        raise Damaged(f"{plan.start} is damaged: some of its weights are NaN or infinite.")
    with explain_out_of_memory("trying the model", LOADING_HINT):
        if reason := why_tree_unsupported(model):
            log.warning("This model takes the slower plain path, because %s.", reason)
        elif plan.embedded_sampler:
            capacity = cache_capacity(model, plan.embedded_sampler, plan.model.max_model_len)
            log.info("The token tree matches a plain pass. The cache holds %d tokens.", capacity)
        else:
            log.info("The token tree matches a plain pass.")
    if plan.model.attention and not reason:
        log.info("The tree has its own attention, so the embedded engine skips model.attention.")
    log.info("Running on %s in %s.", model.device, model.dtype)
