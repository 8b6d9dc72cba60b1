"""A checkpoint, or the base model, made ready to answer."""

from pathlib import Path
from typing import Any

from etude.chat.stopping import stop_ids
from etude.chat.template import ChatTemplate
from etude.config.settings import ModelSettings
from etude.engines.embedded.sampler import EmbeddedSampler
from etude.engines.embedded.settings import EmbeddedSamplerSettings
from etude.engines.embedded.weights import ReloadableWeights, load_weights


class EmbeddedEngine:
    """A `persistent` one keeps its model, and puts each later checkpoint's weights into it."""

    def __init__(
        self,
        model: ModelSettings,
        settings: EmbeddedSamplerSettings,
        root: Path,
        persistent: bool = False,
    ) -> None:
        self._model, self._settings, self._root, self._persistent = (
            model,
            settings,
            root,
            persistent,
        )
        self._kept: ReloadableWeights | None = None
        self._sampler: EmbeddedSampler | None = None

    def load(self, checkpoint: Path | None) -> tuple[ChatTemplate, EmbeddedSampler]:
        self._close_sampler()
        if self._kept and checkpoint:
            self._kept.reload(checkpoint)
            return self._chat, self._start(self._kept.model)
        weights = load_weights(self._model, self._root, checkpoint)
        self._chat: ChatTemplate = ChatTemplate(weights.folder)
        self._stop_ids = {*stop_ids(weights.folder, self._chat.tokenizer)}
        self._kept = ReloadableWeights(weights) if self._persistent else None
        return self._chat, self._start(self._kept.model if self._kept else weights.for_sampling())

    def close(self) -> None:
        self._close_sampler()
        self._kept = None

    def _start(self, model: Any) -> EmbeddedSampler:
        limit = self._model.max_model_len
        self._sampler = EmbeddedSampler(model, self._settings, limit, self._stop_ids)
        return self._sampler

    def _close_sampler(self) -> None:
        if self._sampler:
            self._sampler.close()
