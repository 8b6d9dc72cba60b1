"""The models that a server holds at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from etude.config.components import SamplerSettings
from etude.config.settings import ModelSettings
from etude.engines.loading import open_model
from etude.engines.model import Model
from etude.engines.registry import sampler_of
from etude.schema.sampling import Decoding
from etude.schema.version import Memory


class ModelPool:
    """Opens and closes models while the others answer."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._open: list[SamplerSettings] = []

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
        """A checkpoint for serving. The contexts may end in any order."""
        with open_model(model, sampler, defaults, self._root, checkpoint, memory=memory) as opened:
            self._open.append(sampler)
            try:
                yield opened
            finally:
                self._open.remove(sampler)

    def has_room_for(
        self, model: ModelSettings, sampler: SamplerSettings, checkpoint: Path | None
    ) -> bool:
        """False if the open models must be closed first."""
        return not (self._open and sampler_of(sampler).starts_servers)
