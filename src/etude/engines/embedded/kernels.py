"""Fused float32 CPU kernels for linear layers, LoRA, and Llama's norm and MLP."""

import os
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

_CAPABILITIES: Any = getattr(torch.cpu, "get_capabilities", dict)()
# torch's own choice, MKL, uses AVX-512 only on Intel's processors.
_PREFERS_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in _CAPABILITIES.get("cpu_name", "")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_SILU = (nn.SiLU, type(ACT2FN["silu"]))
# For these, MKL is up to twice as fast with the weight on the left.
_FEW_ROWS = range(4, 56)

if _PREFERS_ONEDNN:
    # torch and oneDNN each keep a kernel for the last 1,024 shapes, and few row counts come again.
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")


def is_cpu_float(tensor_or_model: Any) -> bool:
    return bool(tensor_or_model.device.type == "cpu" and tensor_or_model.dtype == torch.float32)


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, with no gradient."""
    if not is_cpu_float(inputs):
        return nn.functional.linear(inputs, weight, bias)
    if _PREFERS_ONEDNN:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return outputs
    if (rows := inputs.numel() // inputs.shape[-1]) not in _FEW_ROWS or bias is not None:
        return nn.functional.linear(inputs, weight, bias)
    return (weight @ inputs.reshape(rows, -1).T).T.contiguous().view(*inputs.shape[:-1], -1)


def _thin_product(inputs: Tensor, weight: Tensor) -> Tensor:
    return product(inputs, weight) if _PREFERS_ONEDNN else inputs @ weight.T


def speed_up_layers(model: Any) -> None:
    """Patches linear layers, and Llama's norm and MLP, which most models share."""
    for layer in model.modules() if is_cpu_float(model) else []:
        if type(layer) is nn.Linear:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
        elif _has_code_of(layer, LlamaRMSNorm):
            layer.forward = partial(_norm, layer)
        elif _has_code_of(layer, LlamaMLP) and type(layer.act_fn) in _SILU:
            layer.forward = partial(_gated, layer)


def speed_up_adapter(model: Any) -> None:
    for layer in model.modules() if is_cpu_float(model) else []:
        if type(layer) is lora.Linear and _is_plain(layer):
            layer.forward = partial(_adapted_forward, layer)


def _is_plain(layer: Any) -> bool:
    """Whether it is one adapter, with no variant such as DoRA and no bias, on frozen weights."""
    base = layer.base_layer
    is_frozen = type(base) is nn.Linear and not any(p.requires_grad for p in base.parameters())
    is_alone = list(layer.lora_B) == ["default"] and not layer.lora_variant
    return is_frozen and is_alone and layer.lora_B["default"].bias is None


def _forward(layer: nn.Linear, inputs: Tensor) -> Any:
    multiply = _Linear.apply if torch.is_grad_enabled() else product
    return multiply(inputs, layer.weight, layer.bias)


def _adapted_forward(layer: Any, inputs: Tensor) -> Any:
    if layer.disable_adapters or layer.merged:
        return lora.Linear.forward(layer, inputs)
    base, down, up = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
    scale = layer.scaling["default"]
    return _Adapted.apply(inputs, base.weight, base.bias, down.weight, up.weight, scale)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        # It may be a view, which autograd would forbid a model to edit in place.
        return product(inputs, weight, bias).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            product(gradient, weight.T) if for_inputs else None,
            rows.T @ inputs.flatten(0, -2) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


class _Adapted(torch.autograd.Function):
    """A LoRA layer that adds its share in place, where PEFT makes three more tensors."""

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
    ) -> Tensor:
        rows = inputs.flatten(0, -2)
        narrow = _thin_product(rows, down).mul_(scale)
        outputs = product(inputs, weight, bias)
        outputs.view(len(rows), -1).addmm_(narrow, up.T)
        context.save_for_backward(rows, narrow, weight, down, up)
        context.scale = scale
        return outputs.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, narrow, weight, down, up = context.saved_tensors
        wide = gradient.flatten(0, -2).contiguous()
        for_narrow = _thin_product(wide, up.T).mul_(context.scale)
        for_inputs = None
        if context.needs_input_grad[0]:
            for_inputs = product(wide, weight.T).addmm_(for_narrow, down)
            for_inputs = for_inputs.view(*gradient.shape[:-1], -1)
        for_down, for_up = _thin_product(for_narrow.T, rows.T), _thin_product(narrow.T, wide.T).T
        return for_inputs, None, None, for_down, for_up, None


def _has_code_of(layer: nn.Module, original: type[nn.Module]) -> bool:
    """Whether its `forward` is the original's. Some of Transformers' copies differ in a line."""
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
