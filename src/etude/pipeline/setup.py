"""Makes v0, and tries the model before any long work relies on it."""

import logging
from pathlib import Path

from etude.engines.chat import ChatTemplate
from etude.engines.embedded.support import why_no_tree
from etude.engines.embedded.tree_decoder import cache_capacity
from etude.engines.embedded.weights import load_weights, with_new_adapter
from etude.engines.hub import download
from etude.pipeline.plans import SetupPlan
from etude.schema.files import atomic, copy
from etude.schema.identity import derive_seed
from etude.schema.layout import START, Project
from etude.schema.version import seal

log = logging.getLogger(__name__)


def setup(project: Project) -> None:
    plan = SetupPlan.read(project.plan("setup"))
    start = project.root / Path(plan.start).expanduser() if plan.start else None
    download(plan.model, project.root)
    weights = load_weights(plan.model, project.root, start)
    ChatTemplate(weights.folder)
    if reason := why_no_tree(weights.model):
        log.warning("This model takes the slower plain path, because %s.", reason)
    else:
        capacity = cache_capacity(weights.model, plan.sampler, plan.model.max_model_len)
        log.info("The token tree matches a plain pass. The cache holds %d tokens.", capacity)
    log.info("Running on %s in %s.", weights.model.device, weights.model.dtype)
    if start:
        copy(start, project.checkpoint(START))
        return
    with atomic(project.checkpoint(START)) as checkpoint:
        checkpoint.mkdir()
        if plan.model.lora:
            with_new_adapter(weights, derive_seed(plan.seed, "adapter")).save(checkpoint)
        seal(
            checkpoint,
            base_model=plan.model.path,
            base_revision=str(plan.model.revision),
            parent=None,
            step=0,
            cursor=0,
        )
