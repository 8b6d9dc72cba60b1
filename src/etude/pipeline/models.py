"""The models that the settings name, made ready for a gateway."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from etude.config.secrets import reveal
from etude.config.settings import AuxiliarySettings, ModelSettings, SamplerSettings
from etude.rollouts.gateway.endpoint_model import EndpointModel
from etude.rollouts.gateway.model import Model
from etude.rollouts.gateway.token_model import TokenModel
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
) -> Iterator[Model]:
    """With no checkpoint, the base model."""
    weights_id = Version.read(checkpoint).weights_id if checkpoint else "base"
    if sampler.name == "openai":
        yield EndpointModel(sampler, reveal(sampler.api_key), defaults, weights_id, for_training)
        return
    if sampler.name == "vllm":
        from etude.engines.vllm import policy
        from etude.engines.vllm.completions import LOWEST_TEMPERATURE

        with policy.open_policy(model, sampler, root, checkpoint) as (chat, servers):
            yield TokenModel(model, weights_id, chat, servers, defaults, LOWEST_TEMPERATURE)
        return
    from etude.engines.embedded.policy import open_policy

    with open_policy(model, sampler, root, checkpoint) as (chat, engine):
        yield TokenModel(model, weights_id, chat, engine, defaults)


def auxiliary_models(settings: dict[str, AuxiliarySettings]) -> dict[str, Model]:
    return {name: EndpointModel(model, reveal(model.api_key)) for name, model in settings.items()}
