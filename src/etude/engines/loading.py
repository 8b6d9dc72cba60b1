"""The models that the settings name, made ready for a gateway."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from etude.config.components import SamplerSettings
from etude.config.secrets import reveal
from etude.config.settings import AuxiliarySettings, ModelSettings
from etude.engines.model import Model
from etude.engines.openai.model import EndpointModel
from etude.engines.registry import sampler_of
from etude.engines.tips import TipAugmentedModel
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
