"""Turns running out of memory, on a GPU or not, into a message that names what to lower."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from etude.schema.errors import OutOfMemory

LOADING = (
    "Choose a smaller model, or with LoRA set model.dtype to bfloat16 or set model.quantization."
)
SAMPLING = "Lower sampler.cache_mb or sampler.batch_tokens, or else model.max_model_len."
PLAIN_SAMPLING = "Lower runners.concurrency or model.max_model_len."
TRAINING = (
    "Lower trainer.batch_tokens, which leaves the gradient the same. A longer sample goes alone, "
    "so next lower model.max_model_len, set model.lora, or use `trainer: verl`."
)

# torch has a class only for a GPU's failures.
_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "cannot allocate memory")


@contextmanager
def naming_limits(activity: str, hint: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (is_typed or any(sign in str(error).lower() for sign in _SIGNS)):
            raise
        raise OutOfMemory(f"{activity} ran out of memory. {hint}") from error
