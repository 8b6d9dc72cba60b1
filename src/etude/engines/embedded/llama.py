"""Fused forms of Llama's norm, MLP and attention, which most models share."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from etude.engines.embedded.kernels import is_cpu_float, project

FUSED_MODELS = ("llama", "mistral", "qwen2", "qwen3", "smollm3")  # in their norm and MLP at least
_SILU = (nn.SiLU, type(ACT2FN["silu"]))
# Only on a tree, which is first compared with a plain pass through their own code.
_ATTENTIONS = ("LlamaAttention", "Qwen2Attention", "Qwen3Attention")


def fuse_layers(model: Any) -> None:
    for layer in model.modules():
        if _has_code_of(layer, LlamaRMSNorm):
            layer.forward = partial(_norm, layer)
        elif _has_code_of(layer, LlamaMLP) and type(layer.act_fn) in _SILU:
            layer.forward = partial(_gated, layer)
        elif type(layer).__name__ in _ATTENTIONS:
            layer.forward = partial(_attention, layer)


def _has_code_of(layer: nn.Module, original: type[nn.Module]) -> bool:
    """Whether its `forward` is the original's. Some of Transformers' copies differ in a line."""
    own, wanted = getattr(type(layer).forward, "__code__", None), original.forward.__code__
    parts = ("co_code", "co_names", "co_consts")
    return all(getattr(own, part, None) == getattr(wanted, part) for part in parts)


def _norm(layer: Any, hidden_states: Tensor) -> Any:
    weight, epsilon = layer.weight, layer.variance_epsilon
    if not is_cpu_float(hidden_states):
        return nn.functional.rms_norm(hidden_states, weight.shape, weight, epsilon)
    if torch.is_grad_enabled():
        return _Norm.apply(hidden_states, weight, epsilon)
    return (hidden_states * _inverse_rms(hidden_states, epsilon)).mul_(weight)


def _inverse_rms(states: Tensor, epsilon: float) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    return length.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()


def _gated(layer: Any, states: Tensor) -> Any:
    gate, values = project(states, [layer.gate_proj, layer.up_proj])
    if torch.is_grad_enabled():
        return layer.down_proj(_Gate.apply(gate, values))
    return layer.down_proj(nn.functional.silu(gate, inplace=True).mul_(values))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _inverse_rms(states, epsilon)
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


def _attention(layer: Any, *arguments: Any, **named: Any) -> Any:
    if (tree_pass := named.get("tree_pass")) is None:
        return type(layer).forward(layer, *arguments, **named)
    states, (cos, sin) = named["hidden_states"], named["position_embeddings"]
    projected = project(states, [layer.q_proj, layer.k_proj, layer.v_proj])
    query, key, value = (each.view(states.shape[1], -1, layer.head_dim) for each in projected)
    if hasattr(layer, "q_norm"):
        query, key = layer.q_norm(query), layer.k_norm(key)
    cos, sin = cos[0, :, None], sin[0, :, None, : layer.head_dim // 2]
    rotate = _Rotation.apply if torch.is_grad_enabled() else _rotated
    query, key = rotate(query, cos, sin), rotate(key, cos, sin)
    window = getattr(layer, "sliding_window", None)
    output = tree_pass.attend(layer.layer_idx, query, key, value, layer.scaling, window)
    return layer.o_proj(output.reshape(1, len(output), -1)), None


def _rotated(states: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
    rotated = states * cos
    (first, second), (new_first, new_second) = states.chunk(2, -1), rotated.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return rotated


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.save_for_backward(cos, sin)
        return _rotated(states, cos, sin)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.saved_tensors
        return _rotated(gradient, cos, sin, direction=-1), None, None
