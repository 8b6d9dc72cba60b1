"""The trainer that the settings name."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from etude.engines.devices import free_devices
from etude.engines.hub import model_folder
from etude.engines.verl.job import Job
from etude.engines.verl.trainer import open_verl
from etude.pipeline.plans import TrainPlan
from etude.schema.records import Sample


class Trainer(Protocol):
    def survey(self, samples: Sequence[Sample]) -> dict[str, list[list[float]]]:
        """The "logprobs" of each sample's sampled tokens, and with a value head their values."""

    def step(self, samples: Sequence[Sample], global_step: int) -> dict[str, float]: ...

    def save(self, checkpoint: Path) -> None: ...


@contextmanager
def open_trainer(plan: TrainPlan, root: Path, checkpoint: Path) -> Iterator[Trainer]:
    if plan.trainer.name == "verl":
        free_devices()
        job = Job(
            model=plan.model,
            algorithm=plan.algorithm,
            trainer=plan.trainer,
            train=plan.train,
            base=model_folder(plan.model, root).resolve(),
            checkpoint=checkpoint.resolve(),
            root=root.resolve(),
            overrides=plan.verl_engine,
        )
        with open_verl(job, root) as verl:
            yield verl
        return
    from etude.engines.embedded.trainer import EmbeddedTrainer

    yield EmbeddedTrainer(plan.model, plan.algorithm, plan.trainer, plan.train, root, checkpoint)
