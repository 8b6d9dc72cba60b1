"""Estimates each engine's memory by arithmetic on the model's shape. docs/doctor.md has it."""

from dataclasses import dataclass
from pathlib import Path

from etude.cli.doctor.findings import Check
from etude.cli.doctor.machine import GIB, Devices, main_memory
from etude.config.settings import ModelSettings, Settings
from etude.schema.errors import NotEnoughHardware

_LOGIT_COPIES = 3  # the logits, their gradient, and a working copy


@dataclass(frozen=True)
class Shape:
    parameters: int
    in_layers: int  # those that quantization shrinks: all but the embeddings and the head
    trainable: int
    layers: int
    hidden: int
    intermediate: int
    key_width: int
    vocabulary: int

    @property
    def per_layer(self) -> int:
        """Numbers that a layer keeps, for each token, for the backward pass."""
        return 10 * self.hidden + 4 * self.intermediate

    @property
    def per_cached_token(self) -> int:
        return 2 * self.layers * self.key_width


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device."""

    fixed: dict[str, float]
    peak: dict[str, float]  # more, on the longest samples that the settings allow
    hint: str
    share: float = 1.0  # of a GPU that the engine may take


def read_shape(model: ModelSettings, folder: Path) -> Shape:
    from etude.engines.embedded.weights import meta_weights, with_new_adapter

    weights = meta_weights(model, folder)
    network, config = weights.model, weights.model.config.get_text_config()
    parameters = sum(parameter.numel() for parameter in network.parameters())
    ends = {network.get_input_embeddings().weight, network.get_output_embeddings().weight}
    trainable = (with_new_adapter(weights, seed=0) if model.lora else weights).trainable()
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or hidden // heads
    intermediate = getattr(config, "intermediate_size", None)
    return Shape(
        parameters=parameters,
        in_layers=parameters - sum(weight.numel() for weight in ends),
        trainable=sum(parameter.numel() for parameter in trainable.values()),
        layers=config.num_hidden_layers,
        hidden=hidden,
        intermediate=intermediate if isinstance(intermediate, int) else 4 * hidden,
        key_width=(getattr(config, "num_key_value_heads", None) or heads) * head_size,
        vocabulary=config.vocab_size,
    )


def embedded_sampler(shape: Shape, settings: Settings, devices: Devices) -> Estimate:
    model, cache = settings.model, settings.sampler.cache_mb * 2**20
    size = _embedded_size(model, devices)
    fixed = {"weights": _weights(shape, model, size), "cache": cache}
    return Estimate(fixed, {}, "Lower sampler.cache_mb, or choose a smaller model.")


def smallest_cache_mb(shape: Shape, model: ModelSettings, devices: Devices) -> float:
    """What one call of the greatest length takes in the embedded sampler's tree."""
    size = _embedded_size(model, devices)
    return model.max_model_len * (shape.per_cached_token + shape.hidden) * size / 2**20


def embedded_trainer(shape: Shape, settings: Settings, devices: Devices) -> Estimate:
    model = settings.model
    size = _embedded_size(model, devices)
    fixed = {"weights": _weights(shape, model, size), **_training_state(shape, model, 1)}
    if settings.algorithm.kl and not model.lora:
        fixed["reference model"] = 4 * shape.parameters
    tokens = max(settings.trainer.batch_tokens, model.max_model_len)
    return Estimate(
        fixed,
        {f"activations of {tokens} tokens": tokens * shape.layers * shape.per_layer * size},
        "Lower trainer.batch_tokens and model.max_model_len, set model.lora, or use "
        "`trainer: verl` on more GPUs.",
    )


def verl_trainer(shape: Shape, settings: Settings, devices: Devices) -> Estimate:
    """Offloading frees a GPU between steps, and so leaves the peak as it is."""
    model, trainer, on_gpu = settings.model, settings.trainer, devices.are_gpus
    size = _number_size(model, on_gpu)
    ranks = devices.count * trainer.nnodes
    fixed = {"weights": 4 * shape.parameters / ranks, **_training_state(shape, model, ranks)}
    if settings.algorithm.kl and not model.lora and not on_gpu:
        fixed["reference model"] = fixed["weights"]
    rows = trainer.batch_rows
    tokens = rows * model.max_model_len if rows else max(trainer.batch_tokens, model.max_model_len)
    kept = shape.layers * shape.per_layer
    if trainer.gradient_checkpointing:
        kept = shape.layers * shape.hidden + shape.per_layer
    return Estimate(
        fixed,
        {
            f"activations of {tokens} tokens": tokens * kept * size,
            "logits": tokens * shape.vocabulary * _LOGIT_COPIES * size,
        },
        f"Lower trainer.{'batch_rows' if rows else 'batch_tokens'} and model.max_model_len, set "
        "model.lora, or use more GPUs.",
    )


def vllm_sampler(shape: Shape, settings: Settings, devices: Devices) -> Estimate:
    model, sampler = settings.model, settings.sampler
    size, split = _number_size(model, devices.are_gpus), sampler.tensor_parallel
    cache = model.max_model_len * shape.per_cached_token * size
    return Estimate(
        {"weights": _weights(shape, model, size) / split, "cache for one call": cache / split},
        {},
        "Raise sampler.tensor_parallel or sampler.gpu_memory_utilization, or lower "
        "model.max_model_len.",
        sampler.gpu_memory_utilization,
    )


def check_memory(check: Check, estimate: Estimate, devices: Devices) -> None:
    # On the CPU, all the processes draw on one memory.
    copies = 1 if devices.bytes_each else devices.count
    room = devices.bytes_each * estimate.share if devices.bytes_each else main_memory()
    parts = estimate.fixed | estimate.peak
    total = copies * sum(parts.values())
    terms = " + ".join(f"{name} {copies * size / GIB:.1f}" for name, size in parts.items())
    where = "for each GPU" if devices.bytes_each else "of main memory"
    text = f"about {total / GIB:.1f} of {room / GIB:.1f} GiB {where} ({terms})."
    if copies * sum(estimate.fixed.values()) > room:
        raise NotEnoughHardware(f"{text} {estimate.hint}")
    if total > room:
        check.say(f"{text} Only shorter samples fit. {estimate.hint}", "warn")
    else:
        check.say(text)


def _number_size(model: ModelSettings, is_half_by_default: bool) -> int:
    return 2 if model.dtype == "bfloat16" or (model.dtype == "auto" and is_half_by_default) else 4


def _embedded_size(model: ModelSettings, devices: Devices) -> int:
    return _number_size(model, devices.are_gpus and model.lora is not None)


def _weights(shape: Shape, model: ModelSettings, size: int) -> float:
    given = model.quantization or {}
    bits = 4 if given.get("load_in_4bit") else given.get("bits", 8 if given else 8 * size)
    return float(shape.in_layers * bits / 8 + (shape.parameters - shape.in_layers) * size)


def _training_state(shape: Shape, model: ModelSettings, shards: int) -> dict[str, float]:
    """In float32: a gradient, AdamW's two moments, and an adapter's own weights."""
    return {"gradients and optimizer": (16 if model.lora else 12) * shape.trainable / shards}
