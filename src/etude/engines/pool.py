"""The models that a server holds at once, on as few engines as will serve them."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from etude.config.components import SamplerSettings
from etude.config.settings import ModelSettings
from etude.engines.base import SamplerBackend, SharedEngine
from etude.engines.loading import advised
from etude.engines.model import Model
from etude.engines.registry import sampler_of
from etude.engines.runtime import free_devices
from etude.schema.sampling import Decoding
from etude.schema.version import Memory

# These may differ between the versions on one engine.
_OF_A_VERSION = {"lora", "tool_format", "enable_thinking"}


@dataclass(eq=False)
class _Running:
    """An engine, and how many models are open on it."""

    backend: SamplerBackend
    key: object
    shared: SharedEngine | None  # None if its one model has it alone
    models: int = 1


class ModelPool:
    """Opens and closes models while the others answer. Adapters of one base share an engine."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._running: list[_Running] = []
        self._lock = threading.Lock()

    @contextmanager
    def open(
        self,
        model: ModelSettings,
        sampler: SamplerSettings,
        defaults: Decoding,
        checkpoint: Path | None,
        *,
        memory: Memory | None = None,
    ) -> Iterator[Model]:
        """A checkpoint for serving, as `open_model` gives it. The contexts may end in any order."""
        backend = self._backend(model, sampler)
        with self._engine(backend, model, checkpoint) as shared, ExitStack() as stack:
            if shared:
                loaded = stack.enter_context(shared.serve(checkpoint))
                opened = backend.token_model(model, defaults, checkpoint, loaded, now=None)
            else:
                free_devices()  # of a base model that turned out not to be shareable
                opened = stack.enter_context(backend.open(model, defaults, now=None))(checkpoint)
            yield advised(opened, memory, self._root)

    def has_room_for(
        self, model: ModelSettings, sampler: SamplerSettings, checkpoint: Path | None
    ) -> bool:
        """False if the open models must be closed first, as servers keep their GPUs to themselves.

        It raises, as `open` would, if it finds the checkpoint damaged.
        """
        backend = self._backend(model, sampler)
        with self._lock:
            here = [each.backend for each in self._running if not each.backend.endpoint]
            if backend.endpoint or not here:
                return True
            if not any(each.starts_servers for each in [backend, *here]):
                return True
            return self._taker(_key(backend, model), checkpoint) is not None

    def _backend(self, model: ModelSettings, sampler: SamplerSettings) -> SamplerBackend:
        return sampler_of(sampler_of(sampler).fitting_here(model), self._root)

    def _taker(self, key: object, checkpoint: Path | None) -> _Running | None:
        alike = (each for each in self._running if each.key == key)
        return next((each for each in alike if each.shared and each.shared.takes(checkpoint)), None)

    @contextmanager
    def _engine(
        self, backend: SamplerBackend, model: ModelSettings, checkpoint: Path | None
    ) -> Iterator[SharedEngine | None]:
        with self._lock:
            if running := self._taker(key := _key(backend, model), checkpoint):
                running.models += 1
        if running is None:
            running = _Running(backend, key, backend.shared_engine(model, checkpoint))
            with self._lock:
                self._running.append(running)
        try:
            yield running.shared
        finally:
            with self._lock:
                running.models -= 1
                if is_last := running.models == 0:
                    self._running.remove(running)
            if is_last and running.shared:
                running.shared.close()


def _key(backend: SamplerBackend, model: ModelSettings) -> object:
    """What is equal for the versions that may share an engine."""
    settings = backend.settings
    own = {name: getattr(settings, name) for name in type(settings).model_fields}
    # Whether there is an adapter decides the precision.
    return own, model.model_dump(exclude=_OF_A_VERSION), model.lora is None
