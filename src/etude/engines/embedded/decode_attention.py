"""Attention for one new token a branch, on the cache. States are [rows or nodes, heads, size]."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from etude.engines.embedded.block_attention import as_index, take
from etude.engines.embedded.kernels import is_cpu_float
from etude.engines.embedded.sampler_memory import GATHERED_AT_ONCE
from etude.engines.embedded.tree import NodeIds, shared_trunk

_ALIGNMENT = 16  # of a mask's rows, or torch pads it again in every layer

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class InPlaceAttention:
    """Reads the cache where it lies: once what all rows see, and then each row's own keys."""

    def __init__(
        self, paths: Sequence[NodeIds], keys: Tensor, heads: int, window: int | None
    ) -> None:
        capacity, key_heads, _ = keys.shape
        trunk = paths[0][:0] if window else shared_trunk(paths)
        tails = [np.sort(path[-window:] if window else path[len(trunk) :]) for path in paths]
        key_head = np.arange(heads)[:, None] // (heads // key_heads)
        columns = np.concatenate([(tail * key_heads + key_head).ravel() for tail in tails])
        lengths = np.repeat([len(tail) for tail in tails], heads)
        starts = np.concatenate([[0], lengths.cumsum()])
        self._trunk, self._width = as_index(trunk, keys.device), len(trunk) + int(lengths.max())
        rows, entries = torch.from_numpy(starts), torch.from_numpy(columns)
        zeros, shape = torch.zeros(len(columns)), (len(lengths), capacity * key_heads)
        # Of (row, head) by (node, key head).
        self._pattern = torch.sparse_csr_tensor(rows, entries, zeros, shape, check_invariants=False)
        # Its entries' places in a padded matrix.
        shifts = np.arange(len(lengths)) * self._width + len(trunk) - starts[:-1]
        self._places = torch.from_numpy(np.arange(len(columns)) + np.repeat(shifts, lengths))

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        (rows, heads, size), key_heads, pattern = query.shape, keys.shape[1], self._pattern
        query = (query * scale).contiguous()
        scores = query.new_full((rows, key_heads, heads // key_heads, self._width), -torch.inf)
        flat = query.view(-1, size), keys.view(-1, size).T
        own = torch.sparse.sampled_addmm(pattern, *flat, beta=0)
        scores.view(-1).index_copy_(0, self._places, own.values())
        trunk_keys, trunk_values = take(keys, self._trunk), take(values, self._trunk)
        grouped, shared = query.view(rows, key_heads, -1, size), len(trunk_keys)
        scores[..., :shared] = torch.einsum("rkgs,nks->rkgn", grouped, trunk_keys)
        weights = scores.softmax(-1)
        output = torch.nn.functional.embedding_bag(
            pattern.col_indices(),
            values.flatten(0, 1),
            pattern.crow_indices(),
            mode="sum",
            per_sample_weights=weights.view(-1).index_select(0, self._places),
            include_last_offset=True,
        ).view(rows, key_heads, heads // key_heads, -1)
        output += torch.einsum("rkgn,nks->rkgs", weights[..., :shared], trunk_values)
        return output.flatten(1, 2)


class GatheredAttention:
    """Gathers each row's keys into a padded batch, which a GPU takes in a few kernels."""

    def __init__(self, paths: Sequence[NodeIds], keys: Tensor, window: int | None) -> None:
        seen = [path[-window:] if window else path for path in paths]
        lengths = np.array([len(path) for path in seen])
        width = -(-int(lengths.max()) // _ALIGNMENT) * _ALIGNMENT
        is_seen = np.arange(width) < lengths[:, None]
        # Padded with a node of its own, since a NaN in any other would pass the mask.
        nodes = np.repeat([path[-1] for path in seen], width).reshape(-1, width)
        nodes[is_seen] = np.concatenate(seen)
        hidden = torch.from_numpy(~is_seen).to(keys.device)[:, None, None]
        self._rows = max(1, GATHERED_AT_ONCE // (width * keys[0].numel()))
        self._nodes = torch.from_numpy(nodes).to(keys.device).split(self._rows)
        bias = keys.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        self._biases = bias.split(self._rows)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        # The query heads of one key head stand in for a sequence.
        grouped = query.unflatten(1, (keys.shape[1], -1)).split(self._rows)
        parts = [
            torch.nn.functional.scaled_dot_product_attention(
                rows, _gather(keys, nodes), _gather(values, nodes), bias, scale=scale
            )
            for rows, nodes, bias in zip(grouped, self._nodes, self._biases, strict=True)
        ]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).flatten(1, 2)


def _gather(states: Tensor, nodes: Tensor) -> Tensor:
    rows = states.index_select(0, nodes.flatten())
    return rows.view(*nodes.shape, *states.shape[1:]).transpose(1, 2)


DecodeAttention = InPlaceAttention | GatheredAttention


def decode_attention(
    paths: Sequence[NodeIds], keys: Tensor, heads: int, window: int | None
) -> DecodeAttention:
    """The attention of one step, which all layers of one kind share."""
    if is_cpu_float(keys):
        return InPlaceAttention(paths, keys, heads, window)
    return GatheredAttention(paths, keys, window)
