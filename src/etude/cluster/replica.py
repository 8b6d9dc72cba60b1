"""A sampler's replica as a Ray actor, with the chat template and the tokenizer beside it."""

import asyncio
import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from etude.config.components import SamplerSettings
from etude.config.settings import ModelSettings
from etude.engines.base import Loader
from etude.engines.model import Model
from etude.engines.registry import sampler_of
from etude.engines.token_model import TokenModel
from etude.schema.errors import EtudeError
from etude.schema.queries import Query, Reply
from etude.schema.sampling import Decoding
from etude.utils.http import ApiError
from etude.utils.ray import CheckpointRefs, Site, unpack

log = logging.getLogger(__name__)

# After so many, the cause is the work itself, and its calls fail.
_MAX_RESTARTS = 3


@dataclass(frozen=True)
class ReplicaConfig:
    site: Site
    model: ModelSettings
    sampler: SamplerSettings
    defaults: Decoding
    persistent: bool
    threads: int


class ReplicaActor:
    """Errors are returned, so that they arrive as themselves."""

    def __init__(self, config: ReplicaConfig) -> None:
        config.site.enter(config.threads)
        self._config, self._stack = config, ExitStack()
        self._folder = Path(self._stack.enter_context(TemporaryDirectory(prefix="etude-")))
        self._engine = self._stack.enter_context(ExitStack())
        self._losses = 0
        self._load: Loader | None = None
        self._model: Model | None = None
        self._loading = asyncio.Lock()

    async def take(self, weights_id: str, refs: CheckpointRefs | None) -> EtudeError | None:
        async with self._loading:
            try:
                if not self._model or self._model.weights_id != weights_id:
                    self._model = None
                    self._model = await asyncio.to_thread(self._take, refs)
            except EtudeError as error:
                return error
        return None

    def _take(self, refs: CheckpointRefs | None) -> Model:
        config = self._config
        if not self._load:
            try:
                self._engine.close()
            except EtudeError as cause:
                log.warning("Warning: %s", cause)
            backend = sampler_of(config.sampler, config.site.root_of(config.model))
            opening = backend.open(config.model, config.defaults, persistent=config.persistent)
            self._load = self._engine.enter_context(opening)
        return self._load(unpack(refs, self._folder / "checkpoint") if refs else None)

    async def answer(self, weights_id: str, query: Query, seed: int) -> Reply | ApiError | None:
        """None if it lacks those weights, as when it or its engine has been lost."""
        if not (model := self._model) or model.weights_id != weights_id:
            return None
        try:
            answer = model.begin(query, seed, None)
            return await answer.reply
        except asyncio.CancelledError:
            answer.break_off()
            raise
        except ApiError as error:
            is_lost = isinstance(model, TokenModel) and model.sampler.is_lost
            if is_lost and model is self._model and self._losses < _MAX_RESTARTS:
                self._model, self._load, self._losses = None, None, self._losses + 1
            return error if model is self._model else None

    async def leave(self) -> EtudeError | None:
        try:
            await asyncio.to_thread(self._stack.close)
        except EtudeError as error:
            return error
        return None
