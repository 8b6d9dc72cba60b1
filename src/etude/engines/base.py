"""The base classes of the sampler and trainer back ends."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Protocol

from etude.chat.template import ChatTemplate
from etude.config.components import Component, SamplerSettings, TrainerSettings
from etude.config.compose import ResolvedConfig
from etude.config.plans import TrainPlan
from etude.config.sampling import DecodingSettings, EndpointSettings
from etude.config.settings import ModelSettings, RunnerSettings, Settings
from etude.engines.machine import first_gpu, visible_gpus
from etude.engines.model import Model
from etude.engines.resident import Resident, keep, keeps_engines, take
from etude.engines.sizing import Devices, MemoryEstimate, ModelShape
from etude.schema.records import Sample
from etude.schema.sampling import FIXED_NOW, Decoding, Sampler
from etude.schema.version import MODEL_FOLDER, Version

# Gives a checkpoint's model, or with None the base model. The one before it answers no more.
Loader = Callable[[Path | None], Model]


class Engine(Protocol):
    """A running sampler back end, which loads one checkpoint at a time."""

    def load(self, checkpoint: Path | None) -> tuple[ChatTemplate, Sampler]:
        """A checkpoint's template and sampler, or the base model's. The last sampler is closed."""


class SharedEngine(Protocol):
    """A running sampler back end, which serves a base model and its adapters at once."""

    def takes(self, checkpoint: Path | None) -> bool:
        """Whether it can serve this one beside the others."""

    def serve(
        self, checkpoint: Path | None
    ) -> AbstractContextManager[tuple[ChatTemplate, Sampler]]:
        """A checkpoint's template and sampler. The others answer while it comes and goes."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class SmokeTestInputs:
    """What a back end is tried with, before any long work relies on it."""

    model: ModelSettings
    sent: Mapping[str, list[DecodingSettings]]  # to each endpoint, by its key
    trained_on: Collection[str]  # the keys of the endpoints whose replies are
    start: Path | None = None
    decode: Callable[[list[int]], str] | None = None  # the model's tokenizer, in `setup`
    shared: dict[str, Any] = field(default_factory=dict)  # what one has loaded for another


@dataclass(frozen=True)
class Requirements:
    """What an engine needs of this machine, as `etude doctor` weighs it."""

    label: str
    estimate: Callable[[ModelShape, Settings, Devices], MemoryEstimate]
    package: str = "etude"  # whose interpreter it runs in
    python: str | None = None
    devices: int | None = 1  # None is every GPU
    hint: str = "Set model.device to `auto` or `cpu`."  # for too few of them


class Backend(Component):
    """A sampler or a trainer: its settings, its capabilities and its checks.

    It imports its engine only to run it, since `plan` uses it too.
    """

    def runs_on_ray(self, runners: RunnerSettings) -> bool:
        """Whether Ray chooses its nodes."""
        return False

    def can_stay(self, model: ModelSettings) -> bool:
        """Whether its engine is `Offloadable`, and so stays from one stage to the next."""
        return False

    def check(self, scope: ResolvedConfig) -> None:
        """Raises unless it can do what these settings ask of it, on any machine."""

    def check_machine(self, scope: ResolvedConfig) -> None:
        """Raises unless this machine has its packages and its GPUs."""

    def smoke_test(self, test: SmokeTestInputs) -> str | None:
        """Tries it before any long work relies on it, and may say what it found."""

    def requirements(self, runners: RunnerSettings) -> Requirements | None:
        """None if it takes nothing of this machine."""
        return None

    def check_torch(self, model: ModelSettings, cuda: str | None, gpus: int) -> None:
        """Raises unless it can run on a torch that is built for `cuda` and sees so many GPUs."""


class SamplerBackend(Backend, ABC):
    """A way to sample a checkpoint's replies."""

    settings: SamplerSettings
    loads_weights: ClassVar[bool] = True  # or else it stands for one model that cannot change
    lowest_temperature: ClassVar[float] = 0  # above 0
    highest_temperature: ClassVar[float] = math.inf

    def engine(self, model: ModelSettings, persistent: bool) -> AbstractContextManager[Engine]:
        """Its sampler of token ids. A `persistent` one is ready to load many checkpoints."""
        raise NotImplementedError

    def shared_engine(self, model: ModelSettings, first: Path | None) -> SharedEngine | None:
        """A new engine that takes `first` and others like it, or None if it needs one alone."""
        return None

    @contextmanager
    def open(
        self,
        model: ModelSettings,
        defaults: Decoding,
        for_training: bool = False,
        persistent: bool = False,
        now: datetime | None = FIXED_NOW,
    ) -> Iterator[Loader]:
        key = self.settings.model_dump(), model.model_dump(), self.root.resolve()
        stays = keeps_engines() and self.can_stay(model)
        resident = take("sampler", key) if not self.endpoint else None
        with ExitStack() as stack:
            resident = resident or Resident(key, self.engine(model, persistent or stays), stays)
            engine = stack.enter_context(resident).engine
            yield lambda at: self.token_model(model, defaults, at, engine.load(at), now)
            stack.pop_all()
        keep("sampler", resident)

    def token_model(
        self,
        model: ModelSettings,
        defaults: Decoding,
        checkpoint: Path | None,
        loaded: tuple[ChatTemplate, Sampler],
        now: datetime | None,
    ) -> Model:
        from etude.engines.token_model import TokenModel

        weights = weights_id(checkpoint)
        return TokenModel(model, weights, *loaded, defaults, self.lowest_temperature, now)

    @property
    def endpoint(self) -> EndpointSettings | None:
        """The running server that it asks, if it does."""
        settings = self.settings
        return settings if isinstance(settings, EndpointSettings) and settings.base_url else None

    @property
    def starts_servers(self) -> bool:
        """Whether it starts processes that keep their devices to themselves."""
        return False

    @property
    def gpus_per_replica(self) -> int:
        return 1

    def reserved_gpus(self, model: ModelSettings) -> int:
        """How many of this machine's GPUs a trainer must leave to it."""
        return 0

    def runs_on_ray(self, runners: RunnerSettings) -> bool:
        return runners.name == "ray" and self.settings.replicas > 1 and not self.endpoint

    def for_one_replica(self) -> SamplerSettings:
        """Its settings on a Ray node."""
        return self.settings.model_copy(update={"replicas": 1})

    def fitting_here(self, model: ModelSettings) -> SamplerSettings:
        """Its settings with no more replicas than this machine has room for."""
        if (replicas := self.settings.replicas) == 1:
            return self.settings
        gpus = [] if model.device == "cpu" else visible_gpus()
        room = len(gpus[first_gpu(model.device) :]) // self.gpus_per_replica
        return self.settings.model_copy(update={"replicas": max(1, min(replicas, room))})


class Trainer(Protocol):
    """A model with its optimizer."""

    def compute_logprobs(self, samples: Sequence[Sample]) -> dict[str, list[list[float]]]:
        """The "logprobs" of each sample's sampled tokens, and with a value head their "values"."""

    def step(
        self, samples: Sequence[Sample], global_step: int, lr_scale: float = 1.0
    ) -> dict[str, float]:
        """Takes one optimizer step, and gives its metrics."""

    def save(self, checkpoint: Path) -> None:
        """Saves all that training goes on from."""

    def save_weights(self, checkpoint: Path) -> None:
        """Saves only what a sampler needs."""


class TrainerBackend(Backend, ABC):
    """A way to take optimizer steps."""

    settings: TrainerSettings
    has_value_head: ClassVar[bool] = False
    is_distributed: ClassVar[bool] = False  # over trainer.devices on each of trainer.nnodes

    @abstractmethod
    def open(self, plan: TrainPlan, checkpoint: Path) -> AbstractContextManager[Trainer]: ...

    def reload(self, trainer: Trainer, plan: TrainPlan, checkpoint: Path) -> bool:
        """Gives an open trainer another plan or checkpoint. False if it must be opened anew."""
        return False

    def runs_on_ray(self, runners: RunnerSettings) -> bool:
        return self.is_distributed and (runners.name == "ray" or self.settings.nnodes > 1)


def has_full_weights(checkpoint: Path | None) -> bool:
    return checkpoint is not None and (checkpoint / MODEL_FOLDER).is_dir()


def weights_id(checkpoint: Path | None) -> str:
    return Version.read(checkpoint).weights_id if checkpoint else "base"
