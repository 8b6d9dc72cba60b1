"""The embedded engine as a trainer back end."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Self

from pydantic import model_validator

from etude.algorithms.registry import algorithm_of
from etude.config.components import TrainerSettings
from etude.config.plans import TrainPlan
from etude.config.settings import RunnerSettings, Settings
from etude.engines.base import Requirements, SmokeTestInputs, Trainer, TrainerBackend
from etude.engines.embedded.sampler_backend import bytes_per_number, load_and_try
from etude.engines.sizing import Devices, MemoryEstimate, ModelShape, training_state, weight_bytes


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

    def smoke_test(self, test: SmokeTestInputs) -> str:
        model, _ = load_and_try(test, self.root)
        return f"The trainer runs on {model.device} in {model.dtype}."

    def requirements(self, runners: RunnerSettings) -> Requirements:
        return Requirements("embedded trainer", self._memory)

    def _memory(self, shape: ModelShape, run: Settings, devices: Devices) -> MemoryEstimate:
        model, size = run.model, bytes_per_number(run.model, devices)
        fixed = {"weights": weight_bytes(shape, model, size), **training_state(shape, model, 1)}
        if algorithm_of(run.algorithm).needs.base_logprobs and not model.lora:
            fixed["reference model"] = 4 * shape.parameters
        tokens = max(self.settings.batch_tokens, model.max_model_len)
        return MemoryEstimate(
            fixed,
            {f"activations of {tokens} tokens": tokens * shape.layers * shape.per_layer * size},
            "Lower trainer.batch_tokens and model.max_model_len, set model.lora, or use "
            "`trainer: verl` on more GPUs.",
        )
