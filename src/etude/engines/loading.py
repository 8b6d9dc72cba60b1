"""The models that the settings name, made ready for a gateway."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from etude.chat.tips import situation
from etude.config.components import SamplerSettings
from etude.config.secrets import reveal
from etude.config.settings import AuxiliarySettings, ModelSettings
from etude.engines.model import DeferredReply, Model, ModelWrapper, OnProgress, PendingReply
from etude.engines.openai.model import EndpointModel
from etude.engines.registry import sampler_of
from etude.schema.queries import Query
from etude.schema.sampling import Decoding
from etude.schema.version import Memory


@contextmanager
def open_model(
    model: ModelSettings,
    sampler: SamplerSettings,
    defaults: Decoding,
    root: Path,
    checkpoint: Path | None,
    *,
    memory: Memory | None = None,
) -> Iterator[Model]:
    """A checkpoint for serving, whose chat template has the real date."""
    here = sampler_of(sampler_of(sampler).fitting_here(model), root)
    with here.open(model, defaults, now=None) as load:
        yield advised(load(checkpoint), memory, root)


def advised(model: Model, memory: Memory | None, root: Path) -> Model:
    """With a memory, the model is shown its tips."""
    if not (memory and memory.tips) or isinstance(model, EndpointModel):
        return model
    from etude.engines.retriever import Retriever

    return TipAugmentedModel(model, Retriever(memory, root))


def auxiliary_models(settings: dict[str, AuxiliarySettings]) -> dict[str, Model]:
    return {name: EndpointModel(model, reveal(model.api_key)) for name, model in settings.items()}


@dataclass(frozen=True)
class TipAugmentedModel(ModelWrapper):
    """A model whose chat queries get the tips that `retrieve` finds for their situation."""

    retrieve: Callable[[str], list[str]]

    def begin(self, query: Query, seed: int, on_progress: OnProgress) -> PendingReply:
        if query.prompt is not None or query.tips is not None:
            return self.model.begin(query, seed, on_progress)

        async def with_tips() -> PendingReply:
            tips = await asyncio.to_thread(self.retrieve, situation(query.messages))
            return self.model.begin(replace(query, tips=tips), seed, on_progress)

        return DeferredReply(with_tips)
