"""Llama's norm and gated layer, which most models share, in fewer passes and less memory."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from etude.engines.embedded.linear import is_cpu_float

_SILU = (nn.SiLU, type(ACT2FN["silu"]))


def speed_up_llama_layers(model: Any) -> None:
    for layer in model.modules() if is_cpu_float(model) else []:
        if _has_code_of(layer, LlamaRMSNorm):
            layer.forward = partial(_norm, layer)
        elif _has_code_of(layer, LlamaMLP) and type(layer.act_fn) in _SILU:
            layer.forward = partial(_gated, layer)


def _has_code_of(layer: nn.Module, original: type[nn.Module]) -> bool:
    """Transformers copies a class for each model, and some copies differ in a line."""
    own, wanted = getattr(type(layer).forward, "__code__", None), original.forward.__code__
    parts = ("co_code", "co_names", "co_consts")
    return all(getattr(own, part, None) == getattr(wanted, part) for part in parts)


def _norm(layer: Any, hidden_states: Tensor) -> Any:
    return _Norm.apply(hidden_states, layer.weight, layer.variance_epsilon)


def _gated(layer: Any, states: Tensor) -> Any:
    return layer.down_proj(_Gate.apply(layer.gate_proj(states), layer.up_proj(states)))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        scale: Tensor = length.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()
        context.save_for_backward(states, weight, scale)
        return (states * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, scale = context.saved_tensors
        both = gradient * states
        along = (both @ weight)[..., None].mul_(scale.square() / states.shape[-1])
        for_states = (gradient * weight).addcmul_(states, along, value=-1).mul_(scale)
        if not context.needs_input_grad[1]:
            return for_states, None, None
        return for_states, both.mul_(scale).flatten(0, -2).sum(0), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, values: Tensor) -> Tensor:
        context.save_for_backward(gate, values)
        return nn.functional.silu(gate).mul_(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, values = context.saved_tensors
        for_gate = gradient * values
        torch.ops.aten.silu_backward(for_gate, gate, grad_input=for_gate)
        return for_gate, nn.functional.silu(gate).mul_(gradient)
