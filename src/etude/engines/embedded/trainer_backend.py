"""The embedded engine as a trainer back end."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Self

from pydantic import model_validator

from etude.config.components import TrainerSettings
from etude.config.plans import TrainPlan
from etude.config.settings import ModelSettings, RunnerSettings
from etude.engines.base import Requirements, SmokeTestInputs, Trainer, TrainerBackend
from etude.engines.embedded.sampler_backend import is_small_and_on_cpu, load_and_try
from etude.engines.embedded.trainer_memory import trainer_memory


class EmbeddedTrainerSettings(TrainerSettings):
    @model_validator(mode="after")
    def _keep_to_one_node(self) -> Self:
        if self.nnodes > 1:
            raise ValueError("`nnodes` is for verl, since the embedded trainer has one device")
        return self


class EmbeddedTrainerBackend(TrainerBackend):
    """Trains in this process, on one device."""

    settings: EmbeddedTrainerSettings
    has_value_head = True

    def open(self, plan: TrainPlan, checkpoint: Path) -> AbstractContextManager[Trainer]:
        from etude.engines.embedded.trainer import EmbeddedTrainer

        model, algorithm, root = plan.model, plan.algorithm, self.root
        trainer = EmbeddedTrainer(model, algorithm, self.settings, plan.train, root, checkpoint)
        return nullcontext(trainer)

    def can_stay(self, model: ModelSettings) -> bool:
        return is_small_and_on_cpu(model, self.root)

    def smoke_test(self, test: SmokeTestInputs) -> str:
        model, _ = load_and_try(test, self.root)
        return f"The trainer runs on {model.device} in {model.dtype}."

    def requirements(self, runners: RunnerSettings) -> Requirements:
        return Requirements("embedded trainer", partial(trainer_memory, self.settings))
