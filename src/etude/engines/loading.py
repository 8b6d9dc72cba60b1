"""The models that the settings name, made ready for a gateway."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from pathlib import Path

from etude.config.secrets import reveal
from etude.config.settings import AuxiliarySettings, ModelSettings, SamplerSettings
from etude.engines.model import Model
from etude.engines.openai.model import EndpointModel
from etude.engines.tips import TipAugmentedModel
from etude.engines.token_model import TokenModel
from etude.engines.vllm.devices import fitting_here
from etude.schema.memory import Memory
from etude.schema.sampling import FIXED_NOW, Decoding, Engine
from etude.schema.version import Version

# Gives a checkpoint's model, or with None the base model. The one before it answers no more.
Loader = Callable[[Path | None], Model]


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
    """For serving, so its chat template has the real date."""
    with open_loader(model, fitting_here(model, sampler), defaults, root, now=None) as load:
        yield advised(load(checkpoint), memory, root)


@contextmanager
def open_loader(
    model: ModelSettings,
    sampler: SamplerSettings,
    defaults: Decoding,
    root: Path,
    *,
    for_training: bool = False,
    persistent: bool = False,
    now: datetime | None = FIXED_NOW,
) -> Iterator[Loader]:
    """A `persistent` one is ready to load many checkpoints."""
    if sampler.name == "openai":
        key = reveal(sampler.api_key)
        yield lambda at: EndpointModel(sampler, key, defaults, weights_id(at), for_training)
        return
    engine: Engine
    with ExitStack() as stack:
        if sampler.name == "vllm":
            from etude.engines.vllm.completions import LOWEST_TEMPERATURE
            from etude.engines.vllm.policy import VllmEngine

            engine = stack.enter_context(VllmEngine(model, sampler, root))
            lowest = LOWEST_TEMPERATURE
        else:
            from etude.engines.embedded.policy import EmbeddedEngine

            engine = stack.enter_context(closing(EmbeddedEngine(model, sampler, root, persistent)))
            lowest = 0

        def load(checkpoint: Path | None) -> Model:
            chat, loaded = engine.load(checkpoint)
            return TokenModel(model, weights_id(checkpoint), chat, loaded, defaults, lowest, now)

        yield load


def weights_id(checkpoint: Path | None) -> str:
    return Version.read(checkpoint).weights_id if checkpoint else "base"


def advised(model: Model, memory: Memory | None, root: Path) -> Model:
    """With a memory, the model is shown its tips."""
    if not (memory and memory.tips) or isinstance(model, EndpointModel):
        return model
    from etude.engines.retriever import Retriever

    return TipAugmentedModel(model, Retriever(memory, root))


def auxiliary_models(settings: dict[str, AuxiliarySettings]) -> dict[str, Model]:
    return {name: EndpointModel(model, reveal(model.api_key)) for name, model in settings.items()}
