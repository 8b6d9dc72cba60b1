"""Where a version's trainer runs beside its sampler, and when it is loaded."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from etude.algorithms.registry import algorithm_of
from etude.config.components import SamplerSettings, TrainerSettings
from etude.config.plans import TrainPlan
from etude.config.settings import ModelSettings
from etude.engines.base import Trainer
from etude.engines.machine import first_gpu, free_devices, visible_gpus
from etude.engines.registry import sampler_of, trainer_of
from etude.schema.errors import NotEnoughHardware
from etude.utils.ray import connected, gpus_by_node

log = logging.getLogger(__name__)

_NO_ROOM = (
    "the sampler's replicas and the trainer do not have GPUs of their own. Lower sampler.replicas "
    "or trainer.devices, and on Ray use both `runners: ray` and `trainer: verl`"
)
NO_LAG = f"train.max_staleness samples during training, but {_NO_ROOM}."


class LazyTrainer(ExitStack):
    """The plan's trainer, loaded at its first use. A `persistent` one stays for the next round."""

    def __init__(self, plan: TrainPlan, root: Path, persistent: bool) -> None:
        super().__init__()
        self.algorithm = algorithm_of(plan.algorithm, root)
        self._plan, self._backend = plan, trainer_of(plan.trainer, root)
        self._persistent = persistent
        self._trainer: Trainer | None = None

    def at(self, checkpoint: Path) -> Trainer:
        """The trainer with a checkpoint, which must be the last that it saved if it has stayed."""
        if not self._trainer:
            free_devices()
            self._trainer = self.enter_context(self._backend.open(self._plan, checkpoint))
        return self._trainer

    def end_round(self) -> None:
        if not self._persistent:
            self.close()
            self._trainer = None
            free_devices()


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
            is_contested = gpus and sampler_of(sampler).runs_on_ray(later.runners)
            own = _left_on_cluster(sampler, plan.trainer, gpus) if is_contested else None
        else:
            own = gpus_left(plan.model, sampler, plan.trainer)
        if own:
            model = plan.model.model_copy(update={"device": f"cuda:{own[0]}"})
            trainer = plan.trainer.model_copy(update={"devices": len(own)})
            placed = plan.model_copy(update={"model": model, "trainer": trainer})
        elif own is not None and plan.train.max_staleness:
            raise NotEnoughHardware(NO_LAG)
        elif own is not None:
            log.warning("Warning: both models are loaded for every round, since %s.", _NO_ROOM)
        yield None if own == [] else placed


def gpus_left(
    model: ModelSettings, sampler: SamplerSettings, trainer: TrainerSettings
) -> list[int] | None:
    """The trainer's GPUs, after the sampler's: [] if too few are left, None if it reserves none."""
    if not (used := sampler_of(sampler).reserved_gpus(model)):
        return None
    left = [*range(first_gpu(model.device) + used, len(visible_gpus()))]
    wanted = (trainer.devices or len(left)) if trainer_of(trainer).is_distributed else 1
    # Ray, which places several nodes, knows nothing of servers that it did not start.
    return left[:wanted] if wanted <= len(left) and trainer.nnodes == 1 else []


def _left_on_cluster(
    sampler: SamplerSettings, trainer: TrainerSettings, gpus: list[int]
) -> list[int]:
    """As many GPUs as the trainer takes on each of its nodes. Ray says which they are."""
    # Ray knows nothing of the GPU that the embedded trainer takes.
    if not trainer_of(trainer).is_distributed:
        return []
    for each in [trainer.devices] if trainer.devices else range(min(gpus), 0, -1):
        left = [n - each * (at < trainer.nnodes) for at, n in enumerate(sorted(gpus)[::-1])]
        if sum(max(n, 0) // sampler_of(sampler).gpus_per_replica for n in left) >= sampler.replicas:
            return [*range(each)]
    return []
