"""What the stage tells every rank as it starts."""

from pathlib import Path
from typing import Any, Literal

from etude.config.settings import (
    AlgorithmSettings,
    ModelSettings,
    Section,
    TrainerSettings,
    TrainSettings,
)


class Job(Section):
    model: ModelSettings
    algorithm: AlgorithmSettings
    trainer: TrainerSettings
    train: TrainSettings
    base: Path  # the base model's folder
    checkpoint: Path
    loss: Literal["policy_gradient", "supervised"] = "policy_gradient"
    # Keywords for verl's own classes, by the name of their section in verl's settings.
    overrides: dict[str, dict[str, Any]]
