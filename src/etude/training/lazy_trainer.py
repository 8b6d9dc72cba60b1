"""A trainer that is loaded only when a round has something to learn."""

from contextlib import ExitStack
from pathlib import Path

from etude.algorithms.registry import algorithm_of
from etude.config.plans import TrainPlan
from etude.engines.base import Trainer
from etude.engines.devices import free_devices
from etude.engines.registry import trainer_of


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
