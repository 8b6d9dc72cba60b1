"""The verl trainer's settings, and what the stage tells every rank as it starts."""

from pathlib import Path
from typing import Any, NamedTuple

from etude.config.components import AlgorithmSettings, TrainerSettings
from etude.config.section import Count, Limit, Section
from etude.config.settings import ModelSettings, TrainSettings


class VerlSettings(TrainerSettings):
    name: str = "verl"
    python: Limit[str | None] = None
    batch_rows: Limit[Count | None] = None
    remove_padding: Limit[bool] = True
    gradient_checkpointing: Limit[bool] = True
    offload_parameters: Limit[bool] = False
    offload_optimizer: Limit[bool] = False


class VerlJob(Section):
    """All that a rank needs to load its shard and train."""

    model: ModelSettings
    algorithm: AlgorithmSettings
    trainer: VerlSettings
    train: TrainSettings
    base: Path  # the base model's folder
    checkpoint: Path
    root: Path = Path()  # where the user's own loss is
    # Keywords for verl's own classes, by the name of their section in verl's settings.
    overrides: dict[str, dict[str, Any]]


class Rendezvous(NamedTuple):
    """Where the ranks of several nodes find each other."""

    host: str
    port: int
    first_rank: int  # of this node
    ranks: int  # on all nodes
