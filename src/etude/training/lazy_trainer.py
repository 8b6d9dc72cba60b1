"""The trainer that the settings name."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

from etude.cluster.ranks import open_verl_on_ray
from etude.config.plans import TrainPlan
from etude.engines.devices import free_devices
from etude.engines.hub import model_folder
from etude.engines.verl.job import Job
from etude.engines.verl.trainer import open_verl
from etude.schema.records import Sample


class Trainer(Protocol):
    def compute_logprobs(self, samples: Sequence[Sample]) -> dict[str, list[list[float]]]:
        """The "logprobs" of each sample's sampled tokens, and with a value head their values."""

    def step(self, samples: Sequence[Sample], global_step: int) -> dict[str, float]: ...

    def save(self, checkpoint: Path) -> None: ...


class LazyTrainer(ExitStack):
    """Loads the trainer when it is needed. A `persistent` one stays for the next round."""

    def __init__(self, plan: TrainPlan, root: Path, persistent: bool) -> None:
        super().__init__()
        self._plan, self._root, self._persistent = plan, root, persistent
        self._trainer: Trainer | None = None

    def at(self, checkpoint: Path) -> Trainer:
        """`checkpoint` must be the last that it saved, if it has stayed."""
        if not self._trainer:
            free_devices()
            self._trainer = self.enter_context(_opened(self._plan, self._root, checkpoint))
        return self._trainer

    def end_round(self) -> None:
        if not self._persistent:
            self.close()
            self._trainer = None
            free_devices()


@contextmanager
def _opened(plan: TrainPlan, root: Path, checkpoint: Path) -> Iterator[Trainer]:
    if plan.trainer.name == "verl":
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
        on_ray = plan.runners.places(plan.trainer)
        with open_verl_on_ray(job, root, plan.runners) if on_ray else open_verl(job, root) as verl:
            yield verl
        return
    from etude.engines.embedded.trainer import EmbeddedTrainer

    yield EmbeddedTrainer(plan.model, plan.algorithm, plan.trainer, plan.train, root, checkpoint)
