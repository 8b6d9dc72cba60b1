"""A checkpoint, or the base model, made ready to answer."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from etude.config.settings import ModelSettings, SamplerSettings
from etude.engines.chat import ChatTemplate
from etude.engines.embedded.sampler import EmbeddedSampler
from etude.engines.embedded.weights import load_weights


@contextmanager
def open_policy(
    settings: ModelSettings, sampler_settings: SamplerSettings, root: Path, checkpoint: Path | None
) -> Iterator[tuple[ChatTemplate, EmbeddedSampler]]:
    weights = load_weights(settings, root, checkpoint)
    chat = ChatTemplate(weights.folder)
    model = weights.for_sampling()
    ends = model.generation_config.eos_token_id
    stop_ids = {chat.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
    sampler = EmbeddedSampler(model, sampler_settings, settings.max_model_len, stop_ids)
    with closing(sampler):
        yield chat, sampler
