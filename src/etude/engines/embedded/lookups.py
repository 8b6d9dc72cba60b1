"""Attention for branches of one new token, which reads its ancestors where they lie in memory."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from etude.engines.embedded.tree import RayRankGroup, shared_trunk

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


@dataclass(frozen=True)
class Lookups:
    """The nodes that all rows see, and for each row and head the others that it sees."""

    trunk: Tensor | slice
    # A sparse matrix of (row, head) by (node, key head), and its entries' places in a padded one.
    pattern: Tensor
    places: Tensor
    width: int


def make_lookups(
    paths: Sequence[RayRankGroup], keys: Tensor, heads: int, window: int | None
) -> Lookups:
    capacity, key_heads, _ = keys.shape
    trunk = paths[0][:0] if window else shared_trunk(paths)
    tails = [np.sort(path[-window:] if window else path[len(trunk) :]) for path in paths]
    key_head = np.arange(heads)[:, None] // (heads // key_heads)
    columns = np.concatenate([(tail * key_heads + key_head).ravel() for tail in tails])
    lengths = np.repeat([len(tail) for tail in tails], heads)
    starts, width = np.concatenate([[0], lengths.cumsum()]), len(trunk) + int(lengths.max())
    shifts = np.arange(len(lengths)) * width + len(trunk) - starts[:-1]
    pattern = torch.sparse_csr_tensor(
        torch.from_numpy(starts),
        torch.from_numpy(columns),
        torch.zeros(len(columns)),
        (len(lengths), capacity * key_heads),
        check_invariants=False,
    )
    places = torch.from_numpy(np.arange(len(columns)) + np.repeat(shifts, lengths))
    return Lookups(_as_slice_if_unbroken(trunk), pattern, places, width)


def _as_slice_if_unbroken(nodes: RayRankGroup) -> Tensor | slice:
    first = int(nodes[0]) if len(nodes) else 0
    is_unbroken = (np.diff(nodes) == 1).all()
    return slice(first, first + len(nodes)) if is_unbroken else torch.from_numpy(nodes)


def look_up(lookups: Lookups, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """All are [rows or nodes, heads, size]."""
    (rows, heads, size), key_heads, pattern = query.shape, keys.shape[1], lookups.pattern
    query = (query * scale).contiguous()
    scores = query.new_full((rows, key_heads, heads // key_heads, lookups.width), -torch.inf)
    own = torch.sparse.sampled_addmm(pattern, query.view(-1, size), keys.view(-1, size).T, beta=0)
    scores.view(-1).index_copy_(0, lookups.places, own.values())
    trunk_keys, trunk_values = keys[lookups.trunk], values[lookups.trunk]
    grouped, shared = query.view(rows, key_heads, -1, size), len(trunk_keys)
    scores[..., :shared] = torch.einsum("rkgs,nks->rkgn", grouped, trunk_keys)
    weights = scores.softmax(-1)
    output = torch.nn.functional.embedding_bag(
        pattern.col_indices(),
        values.flatten(0, 1),
        pattern.crow_indices(),
        mode="sum",
        per_sample_weights=weights.view(-1).index_select(0, lookups.places),
        include_last_offset=True,
    ).view(rows, key_heads, heads // key_heads, -1)
    output += torch.einsum("rkgn,nks->rkgs", weights[..., :shared], trunk_values)
    return output.flatten(1, 2)
