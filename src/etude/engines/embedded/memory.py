"""The memory that the embedded sampler and trainer are expected to take."""

from etude.algorithms.registry import algorithm_of
from etude.config.components import TrainerSettings
from etude.config.settings import ModelSettings, Settings
from etude.engines.embedded.settings import EmbeddedSamplerSettings
from etude.engines.sizing import (
    Devices,
    MemoryEstimate,
    ModelShape,
    number_size,
    training_state,
    weight_bytes,
)


def sampler_memory(
    settings: EmbeddedSamplerSettings, shape: ModelShape, run: Settings, devices: Devices
) -> MemoryEstimate:
    size, length = bytes_per_number(run.model, devices), run.model.max_model_len
    cache = settings.cache_mb
    one_call = length * (shape.per_cached_token + shape.hidden) * size / 2**20
    problem = (
        f"sampler.cache_mb does not hold one call of {length} tokens. Raise it to "
        f"{int(one_call) + 1} or more, or lower model.max_model_len."
    )
    fixed = {"weights": weight_bytes(shape, run.model, size), "cache": cache * 2**20}
    hint = "Lower sampler.cache_mb, or choose a smaller model."
    return MemoryEstimate(fixed, {}, hint, tree_problem=problem if cache < one_call else None)


def trainer_memory(
    settings: TrainerSettings, shape: ModelShape, run: Settings, devices: Devices
) -> MemoryEstimate:
    model, size = run.model, bytes_per_number(run.model, devices)
    fixed = {"weights": weight_bytes(shape, model, size), **training_state(shape, model, 1)}
    if algorithm_of(run.algorithm).needs.base_logprobs and not model.lora:
        fixed["reference model"] = 4 * shape.parameters
    tokens = max(settings.batch_tokens, model.max_model_len)
    return MemoryEstimate(
        fixed,
        {f"activations of {tokens} tokens": tokens * shape.layers * shape.per_layer * size},
        "Lower trainer.batch_tokens and model.max_model_len, set model.lora, or use "
        "`trainer: verl` on more GPUs.",
    )


def bytes_per_number(model: ModelSettings, devices: Devices) -> int:
    return number_size(model, devices.are_gpus and model.lora is not None)
