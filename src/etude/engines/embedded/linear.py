"""Float32 linear layers through oneDNN, which torch ships but does not choose for them.

On AMD processors torch's own choice, MKL, takes about a third longer.
"""

import platform
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def speed_up_linear_layers(model: Any) -> None:
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    if not (is_x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return
    if model.device.type == "cpu" and model.dtype == torch.float32:
        for layer in model.modules():
            if type(layer) is nn.Linear:
                layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    outputs: Tensor = _Linear.apply(inputs, layer.weight, layer.bias)
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            gradient @ weight if for_inputs else None,
            rows.T @ inputs.flatten(0, -2) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )
