"""What the stage tells every rank as it starts."""

from pathlib import Path
from typing import Any, NamedTuple

from etude.config.algorithm import AlgorithmSettings
from etude.config.section import Section
from etude.config.settings import ModelSettings, TrainerSettings, TrainSettings


class Job(Section):
    model: ModelSettings
    algorithm: AlgorithmSettings
    trainer: TrainerSettings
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
