"""Whether a version's sampler and trainer can stay up together, and on which devices."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from etude.config.settings import ModelSettings, SamplerSettings, TrainerSettings
from etude.engines.vllm.devices import share_gpus, visible_gpus
from etude.pipeline.cluster.connection import connected, gpus_by_node
from etude.pipeline.plans import TrainPlan
from etude.schema.errors import InputError

log = logging.getLogger(__name__)

NO_ROOM = (
    "the sampler's replicas and the trainer do not have GPUs of their own. Lower sampler.replicas "
    "or trainer.devices"
)
NO_LAG = f"train.max_staleness samples during training, but {NO_ROOM}."


@contextmanager
def side_by_side(plan: TrainPlan, root: Path) -> Iterator[TrainPlan | None]:
    """The plan with its trainer clear of the sampler, or None if they take turns."""
    if (later := plan.later_rounds) is None:
        yield None
        return
    sampler, placed = later.sampler, plan
    with ExitStack() as stack:
        if later.runners.name == "ray":
            gpus = gpus_by_node(stack.enter_context(connected(root)), plan.model)
            fits = not later.runners.places(sampler) or _fit_cluster(sampler, plan.trainer, gpus)
        elif fits := (own := gpus_left(plan.model, sampler, plan.trainer)) != []:
            placed = _moved(plan, own) if own else plan
        if not fits and plan.train.max_staleness:
            raise InputError(NO_LAG)
        if not fits:
            log.warning("Warning: both models are loaded for every round, since %s.", NO_ROOM)
        if plan.train.max_staleness and sampler.name == plan.trainer.name == "embedded":
            stack.enter_context(_half_the_threads())
        yield placed if fits else None


def gpus_left(
    model: ModelSettings, sampler: SamplerSettings, trainer: TrainerSettings
) -> list[int] | None:
    """Those after vLLM's that the trainer takes: [] if too few are left, None if vLLM has none."""
    if sampler.name != "vllm" or sampler.base_url:
        return None
    if not (used := sum(map(len, share_gpus(model, sampler)))):
        return None
    left = [*range(int(model.device.partition(":")[2] or 0) + used, len(visible_gpus()))]
    wanted = (trainer.devices or len(left)) if trainer.name == "verl" else 1
    return left[:wanted] if wanted <= len(left) else []


def _moved(plan: TrainPlan, gpus: list[int]) -> TrainPlan:
    model = plan.model.model_copy(update={"device": f"cuda:{gpus[0]}"})
    trainer = plan.trainer.model_copy(update={"devices": len(gpus)})
    return plan.model_copy(update={"model": model, "trainer": trainer})


def _fit_cluster(sampler: SamplerSettings, trainer: TrainerSettings, gpus: list[int]) -> bool:
    if not gpus:
        return True
    # Ray does not know of the GPU that the embedded trainer takes.
    if trainer.name != "verl":
        return False
    each = trainer.devices or min(gpus)
    left = [count - each * (at < trainer.nnodes) for at, count in enumerate(sorted(gpus)[::-1])]
    return sum(max(count, 0) // sampler.tensor_parallel for count in left) >= sampler.replicas


@contextmanager
def _half_the_threads() -> Iterator[None]:
    """Two teams of threads that each want every core spend their time waiting for one another."""
    import torch

    torch.set_num_threads(max(1, (threads := torch.get_num_threads()) // 2))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
