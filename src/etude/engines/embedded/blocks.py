"""Cuts a pass over a tree into small attention problems, so no mask spans the whole of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from etude.engines.embedded.tree import Branch, shared_trunk

_ROWS = 128
# Unrelated branches in one block each pay for the others' keys, so a block holds few of them.
_BRANCHES = 16


@dataclass(frozen=True)
class Block:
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


def make_blocks(branches: Sequence[Branch], device: torch.device) -> list[Block]:
    """Rows are the branches' new tokens, in order."""
    blocks: list[Block] = []
    for pieces in _cut(branches):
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


def _block(pieces: list[Branch], first_row: int, device: torch.device) -> Block:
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
    arrays = (
        positions,
        np.concatenate([trunk, tail_keys]),
        np.concatenate([np.arange(len(trunk)), tail_positions]),
        mask,
    )
    return Block(
        slice(first_row, first_row + row), *(torch.from_numpy(a).to(device) for a in arrays)
    )
