"""Tree attention in small blocks, so that no mask spans the whole tree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.engines.embedded.kernels import is_cpu_float
from etude.engines.embedded.tree import Branch, by_root, shared_trunk

_ROWS = 128
# Unrelated branches in one block each pay for the others' keys, so a block holds few of them.
_BRANCHES = 16
# What `scaled_dot_product_attention` calls on a CPU. Its two halves spare attending again.
_CPU_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_CPU_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True)
class AttentionBlock:
    """Consecutive new tokens, and the nodes that any of them attends to."""

    rows: slice
    positions: Tensor
    keys: Tensor
    key_positions: Tensor
    # Which of the last keys each row sees. Those before them are ancestors of every row.
    tail_mask: Tensor

    def mask(self, window: int | None) -> Tensor:
        common = len(self.keys) - self.tail_mask.shape[1]
        mask = torch.nn.functional.pad(self.tail_mask, (common, 0), value=True)
        if window is not None:
            mask = mask & (self.key_positions > self.positions[:, None] - window)
        return mask

    def bias(self, window: int | None) -> Tensor:
        return torch.where(self.mask(window), 0.0, -torch.inf)


def make_blocks(branches: Sequence[Branch], device: torch.device) -> list[AttentionBlock]:
    """Cuts the branches' new tokens, in order, into blocks."""
    blocks: list[AttentionBlock] = []
    # No block spans two roots, since a NaN in one's keys would pass the mask.
    for run in by_root(branches):
        for pieces in _cut(run):
            blocks.append(_block(pieces, blocks[-1].rows.stop if blocks else 0, device))
    return blocks


def _cut(branches: Sequence[Branch]) -> Iterator[list[Branch]]:
    pieces: list[Branch] = []
    room = _ROWS
    for branch in branches:
        done = 0
        while tokens := branch.tokens[done : done + room]:
            done, room = done + len(tokens), room - len(tokens)
            pieces.append(Branch(branch.path[: branch.start + done], tokens))
            if room == 0 or len(pieces) == _BRANCHES:
                yield pieces
                pieces, room = [], _ROWS
    if pieces:
        yield pieces


def _block(pieces: list[Branch], first_row: int, device: torch.device) -> AttentionBlock:
    trunk = shared_trunk([piece.path[: piece.start] for piece in pieces])
    tails = [piece.path[len(trunk) :] for piece in pieces]
    tail_keys = np.unique(np.concatenate(tails))
    positions = np.concatenate([np.arange(piece.start, len(piece.path)) for piece in pieces])
    tail_positions = np.empty(len(tail_keys), dtype=np.int64)
    mask = np.zeros((len(positions), len(tail_keys)), dtype=bool)
    row = 0
    for piece, tail in zip(pieces, tails, strict=True):
        rows = slice(row, row + len(piece.tokens))
        columns, depths = np.searchsorted(tail_keys, tail), np.arange(len(trunk), len(piece.path))
        tail_positions[columns] = depths
        mask[rows, columns] = depths <= positions[rows, None]
        row = rows.stop
    keys = np.concatenate([trunk, tail_keys])
    key_positions = np.concatenate([np.arange(len(trunk)), tail_positions])
    tensors = (torch.from_numpy(a).to(device) for a in (positions, keys, key_positions, mask))
    return AttentionBlock(slice(first_row, first_row + row), *tensors)


class BlockAttention(torch.autograd.Function):
    """Attention on states of [tokens, heads, size], block by block.

    No block's keys or scores are kept for the backward pass, so memory grows only with the nodes.
    """

    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: list[AttentionBlock],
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


def _gather(block: AttentionBlock, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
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
