"""Where a version's trainer runs beside its sampler, and when it is loaded."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from etude.algorithms.registry import algorithm_of
from etude.config.components import SamplerSettings, TrainerSettings
from etude.config.plans import TrainPlan
from etude.config.settings import ModelSettings
from etude.engines.base import Trainer
from etude.engines.machine import first_gpu, visible_gpus
from etude.engines.registry import sampler_of, trainer_of
from etude.engines.resident import Resident, discard, keep, keeps_engines, take
from etude.engines.runtime import free_devices
from etude.schema.errors import NotEnoughHardware
from etude.schema.version import Version
from etude.utils.ray import connected, gpus_by_node

log = logging.getLogger(__name__)

_NO_ROOM = (
    "the sampler's replicas and the trainer do not have GPUs of their own. Lower sampler.replicas "
    "or trainer.devices, and on Ray use both `runners: ray` and `trainer: verl`"
)
NO_LAG = f"train.max_staleness samples during training, but {_NO_ROOM}."


class LazyTrainer:
    """The plan's trainer, loaded at its first use unless an earlier stage has left it.

    A `persistent` one keeps its devices between rounds. Any other is offloaded, or else closed.
    """

    def __init__(self, plan: TrainPlan, root: Path, persistent: bool) -> None:
        self.algorithm = algorithm_of(plan.algorithm, root)
        self._plan, self._backend = plan, trainer_of(plan.trainer, root)
        self._persistent = persistent
        self._resident: Resident[Trainer] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        resident, self._resident = self._resident, None
        if resident and failure[0]:
            resident.__exit__(*failure)
        elif resident:
            keep("trainer", resident)
        if resident and not resident.can_stay:
            del resident
            free_devices()

    def at(self, checkpoint: Path) -> Trainer:
        """The trainer with a checkpoint, which must be the last that it saved if it has stayed."""
        if not self._resident:
            free_devices()
            self._resident = self._left_behind(checkpoint) or self._open(checkpoint)
        self._resident.onload()
        return self._resident.engine

    @property
    def stays(self) -> bool:
        """Whether it is likely to have its state still when the next round needs it."""
        return bool(self._resident and (self._persistent or self._resident.can_stay))

    def end_round(self, checkpoint: Path) -> bool:
        """Leaves the devices to the sampler if they share them. False if it must be closed."""
        assert self._resident
        self._resident.holds = self._state(checkpoint)
        return self._persistent or self._resident.offload()

    def close(self) -> None:
        self.__exit__(None, None, None)

    def _open(self, checkpoint: Path) -> Resident[Trainer]:
        plan, backend = self._plan, self._backend
        # Ray would keep its GPUs from the sampler's replicas.
        stays = keeps_engines() and not backend.runs_on_ray(plan.runners)
        opening = backend.open(plan, checkpoint)
        return Resident(self._key, opening, stays and backend.can_stay(plan.model))

    def _left_behind(self, checkpoint: Path) -> Resident[Trainer] | None:
        if not (found := take("trainer", self._key)):
            return None
        with ExitStack() as closing:
            closing.callback(discard, found)
            holds, found.holds = found.holds, None
            is_current = holds == self._state(checkpoint)
            if is_current or self._backend.reload(found.engine, self._plan, checkpoint):
                closing.pop_all()
                return found
        return None

    @property
    def _key(self) -> object:
        """What decides its processes and their devices."""
        plan = self._plan
        on_ray = self._backend.runs_on_ray(plan.runners)
        return plan.model_dump(include={"model", "trainer"}), self._backend.root.resolve(), on_ray

    def _state(self, checkpoint: Path) -> object:
        settings = self._plan.model_dump(include={"algorithm", "train", "verl_engine"})
        return settings, Version.read(checkpoint).id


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
            log.warning("Warning: the two models take turns in every round, since %s.", _NO_ROOM)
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
