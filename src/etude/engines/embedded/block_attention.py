"""Attention block by block, on states of [tokens, heads, size].

No block's keys or scores are kept for the backward pass, so memory grows only with the nodes.
"""

from typing import Any

import torch
from torch import Tensor

from etude.engines.embedded.blocks import Block
from etude.engines.embedded.linear import is_cpu_float

# What `scaled_dot_product_attention` calls on a CPU. Its two halves spare attending again.
_CPU_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_CPU_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: list[Block],
        scale: float,
        window: int | None,
    ) -> Tensor:
        has_halves = is_cpu_float(query) and key.shape[-1] == value.shape[-1]
        attend = _CPU_FORWARD if has_halves else _attend
        results = [
            attend(*_gather(b, query, key, value), attn_mask=b.bias(window), scale=scale)
            for b in blocks
        ]
        output = torch.cat([_by_token(part) for part, _ in results])
        context.save_for_backward(query, key, value, output)
        context.options = (blocks, [log_sums for _, log_sums in results], scale, window)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *states, output = (saved.detach() for saved in context.saved_tensors)
        blocks, all_log_sums, scale, window = context.options
        for_query = states[0].new_empty(states[0].shape)
        sums = [shared.new_zeros(shared.shape, dtype=torch.float32) for shared in states[1:]]
        for block, log_sums in zip(blocks, all_log_sums, strict=True):
            slope, inputs = _by_head(gradient[block.rows]), _gather(block, *states)
            options: dict[str, Any] = {"attn_mask": block.bias(window), "scale": scale}
            if log_sums is None:
                with torch.enable_grad():
                    again, _ = _attend(*(part.requires_grad_() for part in inputs), **options)
                parts = torch.autograd.grad(again, inputs, slope)
            else:
                made = _by_head(output[block.rows])
                parts = _CPU_BACKWARD(slope, *inputs, made, log_sums, 0.0, False, **options)
            for_query[block.rows] = _by_token(parts[0])
            for total, part in zip(sums, parts[1:], strict=True):
                total.index_add_(0, block.keys, _by_token(part).float())
        return for_query, *(total.to(gradient.dtype) for total in sums), None, None, None


def _gather(block: Block, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    seen = (states.index_select(0, block.keys) for states in (key, value))
    return tuple(_by_head(states) for states in (query[block.rows], *seen))


def _by_head(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]


def _by_token(states: Tensor) -> Tensor:
    return states[0].transpose(0, 1)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, *, attn_mask: Tensor, scale: float
) -> tuple[Tensor, None]:
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask.to(query.dtype), scale=scale, enable_gqa=True
    )
    return output, None
