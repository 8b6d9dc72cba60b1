"""Tree attention in small blocks, so that no mask spans the whole tree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.engines.embedded.sdpa import masked_attention
from etude.engines.embedded.tree import Branch, NodeIds, by_root, shared_trunk


class BlockSize(NamedTuple):
    """The most new tokens in a block, and the most older keys that only some of them see."""

    rows: int
    unshared: int


# Every row pays for all of its block's keys, but a GPU pays more for each kernel that it starts.
_ON_CPU, _ON_GPU = BlockSize(128, 256), BlockSize(2048, 4096)
# What `scaled_dot_product_attention` calls on a CPU. Its two halves spare attending again.
_CPU_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_CPU_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True)
class AttentionBlock:
    """Consecutive new tokens, and the nodes that any of them attends to."""

    rows: slice
    keys: Tensor | slice
    positions: Tensor
    key_positions: Tensor
    # Which of the last keys each row does not see. Those before them are ancestors of every row.
    is_hidden: Tensor

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        seen = (take(states, self.keys) for states in (key, value))
        return [_by_head(states) for states in (query[self.rows], *seen)]

    def options(self, key: Tensor, scale: float, window: int | None) -> dict[str, Any]:
        bias = key.new_zeros(len(self.positions), len(self.key_positions))
        bias[:, -self.is_hidden.shape[1] :].masked_fill_(self.is_hidden, -torch.inf)
        if window is not None:
            bias.masked_fill_(self.key_positions <= self.positions[:, None] - window, -torch.inf)
        return {"attn_mask": bias, "scale": scale}


def as_index(nodes: NodeIds, device: torch.device) -> Tensor | slice:
    """A slice if they are unbroken, which is read with no copy."""
    first = int(nodes[0]) if len(nodes) else 0
    is_unbroken = (np.diff(nodes) == 1).all()
    return slice(first, first + len(nodes)) if is_unbroken else torch.from_numpy(nodes).to(device)


def take(states: Tensor, index: Tensor | slice) -> Tensor:
    return states[index] if isinstance(index, slice) else states.index_select(0, index)


def make_blocks(branches: Sequence[Branch], device: torch.device) -> list[AttentionBlock]:
    """Cuts the branches' new tokens, in order, into blocks."""
    blocks: list[AttentionBlock] = []
    # No block spans two roots, since a NaN in one's keys would pass the mask.
    for run in by_root(branches):
        for pieces in _cut(run, _ON_CPU if device.type == "cpu" else _ON_GPU):
            blocks.append(_block(pieces, blocks[-1].rows.stop if blocks else 0, device))
    return blocks


def _cut(branches: Sequence[Branch], size: BlockSize) -> Iterator[list[Branch]]:
    pieces: list[Branch] = []
    room, unshared = size.rows, 0
    for branch in branches:
        if pieces:
            older = branch.path[: branch.start]
            unshared += len(older) - len(shared_trunk([older, pieces[-1].path]))
        done = 0
        while done < len(branch.tokens):
            if room == 0 or unshared > size.unshared:
                yield pieces
                pieces, room, unshared = [], size.rows, 0
            tokens = branch.tokens[done : done + room]
            done, room = done + len(tokens), room - len(tokens)
            pieces.append(Branch(branch.path[: branch.start + done], tokens))
    if pieces:
        yield pieces


def _block(pieces: list[Branch], first_row: int, device: torch.device) -> AttentionBlock:
    trunk = shared_trunk([piece.path[: piece.start] for piece in pieces])
    tails = [piece.path[len(trunk) :] for piece in pieces]
    tail_keys = np.unique(np.concatenate(tails))
    positions = np.concatenate([np.arange(piece.start, len(piece.path)) for piece in pieces])
    tail_positions = np.empty(len(tail_keys), dtype=np.int64)
    is_hidden = np.ones((len(positions), len(tail_keys)), dtype=bool)
    row = 0
    for piece, tail in zip(pieces, tails, strict=True):
        rows = slice(row, row + len(piece.tokens))
        columns, depths = np.searchsorted(tail_keys, tail), np.arange(len(trunk), len(piece.path))
        tail_positions[columns] = depths
        is_hidden[rows, columns] = depths > positions[rows, None]
        row = rows.stop
    keys = np.concatenate([trunk, tail_keys])
    key_positions = np.concatenate([np.arange(len(trunk)), tail_positions])
    moved = [torch.from_numpy(array).to(device) for array in (positions, key_positions, is_hidden)]
    return AttentionBlock(slice(first_row, first_row + row), as_index(keys, device), *moved)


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
        has_halves = _has_halves(key, value)
        # Made first, since small tensors that outlive a block would cut the heap into pieces.
        output = query.new_empty(*query.shape[:2], value.shape[2])
        log_sums = query.new_empty(query.shape[:2], dtype=torch.float32)
        for block in blocks:
            inputs, options = block.inputs(query, key, value), block.options(key, scale, window)
            if has_halves:
                part, sums = _CPU_FORWARD(*inputs, **options)
                log_sums[block.rows] = _by_token(sums)
            else:
                part = masked_attention(*inputs, **options)
            output[block.rows] = _by_token(part)
        context.save_for_backward(query, key, value, output, log_sums)
        context.options = (blocks, scale, window)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = (saved.detach() for saved in context.saved_tensors)
        blocks, scale, window = context.options
        for_query = query.new_empty(query.shape)
        totals = [shared.new_zeros(shared.shape, dtype=torch.float32) for shared in (key, value)]
        for block in blocks:
            inputs, options = block.inputs(query, key, value), block.options(key, scale, window)
            slope = _by_head(gradient[block.rows])
            if _has_halves(key, value):
                made = (_by_head(each[block.rows]) for each in (output, log_sums))
                parts = _CPU_BACKWARD(slope, *inputs, *made, 0.0, False, **options)
            else:
                with torch.enable_grad():
                    again = masked_attention(*(each.requires_grad_() for each in inputs), **options)
                parts = torch.autograd.grad(again, inputs, slope)
            for_query[block.rows] = _by_token(parts[0])
            for total, part in zip(totals, parts[1:], strict=True):
                if isinstance(block.keys, slice):
                    total[block.keys].add_(_by_token(part))
                else:
                    total.index_add_(0, block.keys, _by_token(part).float())
        return for_query, *(total.to(gradient.dtype) for total in totals), None, None, None


def _has_halves(key: Tensor, value: Tensor) -> bool:
    return key.device.type == "cpu" and key.shape[-1] == value.shape[-1]


def _by_head(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]


def _by_token(states: Tensor) -> Tensor:
    return states[0].transpose(0, 1)
