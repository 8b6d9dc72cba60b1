"""The memory that each of verl's ranks is expected to take."""

from etude.algorithms.registry import algorithm_of
from etude.config.settings import Settings
from etude.engines.sizing import Devices, MemoryEstimate, ModelShape, number_size, training_state
from etude.engines.verl.job import VerlSettings

_LOGIT_COPIES = 3  # the logits, their gradient, and a working copy


def rank_memory(
    settings: VerlSettings, shape: ModelShape, run: Settings, devices: Devices
) -> MemoryEstimate:
    # Offloading frees a GPU between steps, and so leaves the peak as it is.
    model, trainer, on_gpu = run.model, settings, devices.are_gpus
    size, ranks = number_size(model, on_gpu), devices.count * trainer.nnodes
    fixed = {"weights": 4 * shape.parameters / ranks, **training_state(shape, model, ranks)}
    if algorithm_of(run.algorithm).needs.base_logprobs and not model.lora and not on_gpu:
        fixed["reference model"] = fixed["weights"]
    rows, length = trainer.batch_rows, model.max_model_len
    tokens = rows * length if rows else max(trainer.batch_tokens, length)
    kept = shape.layers * shape.per_layer
    if trainer.gradient_checkpointing:
        kept = shape.layers * shape.hidden + shape.per_layer
    peak: dict[str, float] = {f"activations of {tokens} tokens": tokens * kept * size}
    peak["logits"] = tokens * shape.vocabulary * _LOGIT_COPIES * size
    batch = "trainer.batch_rows" if rows else "trainer.batch_tokens"
    hint = f"Lower {batch} and model.max_model_len, set model.lora, or use more GPUs."
    return MemoryEstimate(fixed, peak, hint)
