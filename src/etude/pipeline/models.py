"""The models that the settings name, made ready for a gateway."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from etude.config.secrets import reveal
from etude.config.settings import AuxiliarySettings, ModelSettings, SamplerSettings
from etude.rollouts.gateway.advised import AdvisedModel
from etude.rollouts.gateway.endpoint_model import EndpointModel
from etude.rollouts.gateway.model import Model
from etude.rollouts.gateway.token_model import TokenModel
from etude.schema.memory import Memory
from etude.schema.sampling import Decoding
from etude.schema.version import Version


@contextmanager
def open_model(
    model: ModelSettings,
    sampler: SamplerSettings,
    defaults: Decoding,
    root: Path,
    checkpoint: Path | None,
    *,
    for_training: bool = False,
    memory: Memory | None = None,
) -> Iterator[Model]:
    """With no checkpoint, the base model. With a memory, it is shown its tips."""
    weights_id = Version.read(checkpoint).weights_id if checkpoint else "base"
    if sampler.name == "openai":
        yield EndpointModel(sampler, reveal(sampler.api_key), defaults, weights_id, for_training)
        return
    if sampler.name == "vllm":
        from etude.engines.vllm import policy
        from etude.engines.vllm.completions import LOWEST_TEMPERATURE

        with policy.open_policy(model, sampler, root, checkpoint) as (chat, servers):
            served = TokenModel(model, weights_id, chat, servers, defaults, LOWEST_TEMPERATURE)
            yield _advised(served, memory, root)
        return
    from etude.engines.embedded.policy import open_policy

    with open_policy(model, sampler, root, checkpoint) as (chat, engine):
        yield _advised(TokenModel(model, weights_id, chat, engine, defaults), memory, root)


def _advised(model: TokenModel, memory: Memory | None, root: Path) -> Model:
    if not (memory and memory.tips):
        return model
    from etude.engines.retriever import Retriever

    return AdvisedModel(model, Retriever(memory, root))


def auxiliary_models(settings: dict[str, AuxiliarySettings]) -> dict[str, Model]:
    return {name: EndpointModel(model, reveal(model.api_key)) for name, model in settings.items()}
