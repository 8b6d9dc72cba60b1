"""Activation recomputation, for a pass whose activations would not fit."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import psutil
import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.engines.embedded.shape import layer_shape
from etude.engines.embedded.weights import is_quantized
from etude.engines.runtime import memory_size
from etude.engines.sizing import must_recompute


@contextmanager
def recomputed_if_needed(
    model: Any, tokens: int, again: Callable[[], AbstractContextManager[None]] = nullcontext
) -> Iterator[None]:
    """For a forward pass. A layer may keep only its input, and run once more within `again`."""
    if not (torch.is_grad_enabled() and _is_too_large(model, tokens)):
        yield
        return
    # Transformers' own switch works only in training mode, which would turn dropout on.
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    run = partial(checkpoint, use_reentrant=False, context_fn=lambda: (nullcontext(), again()))
    for layer in layers:
        layer.forward = partial(run, layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _is_too_large(model: Any, tokens: int) -> bool:
    config = model.config.get_text_config()
    numbers = tokens * config.num_hidden_layers * layer_shape(config).kept(is_quantized(model))
    return must_recompute(numbers * model.dtype.itemsize, free_memory(model.device))


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    allowed = memory_size() - psutil.Process().memory_info().rss
    return int(min(psutil.virtual_memory().available, allowed))
