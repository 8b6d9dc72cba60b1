"""Attention in which a token sees only its ancestors, as a Transformers attention function."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from etude.engines.embedded.block_attention import BlockAttention
from etude.engines.embedded.blocks import Block, make_blocks
from etude.engines.embedded.linear import is_cpu_float
from etude.engines.embedded.lookups import Lookups, look_up, make_lookups
from etude.engines.embedded.tree import Branch, RayRankGroup

_IMPLEMENTATION = "etude_tree"


class NodeMemory:
    """What each node computed, in rows that are allocated once and written in place."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tensors: dict[object, Tensor] = {}

    def __getitem__(self, name: object) -> Tensor:
        return self._tensors[name]

    @property
    def bytes_per_node(self) -> int:
        return sum(tensor[0].nbytes for tensor in self._tensors.values())

    def write(self, name: object, nodes: Tensor, rows: Tensor) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = rows.new_empty(self._capacity, *rows.shape[1:])
        return self._tensors[name].index_copy_(0, nodes, rows)


@dataclass(frozen=True)
class _Pass:
    nodes: Tensor
    # The first rows are looked up, by these paths. The blocks have the others.
    paths: list[RayRankGroup]
    blocks: list[Block]
    memory: NodeMemory | None
    lookups: dict[object, Lookups] = field(default_factory=dict)


def tree_hidden_states(
    model: Any, branches: Sequence[Branch], memory: NodeMemory | None = None
) -> Tensor:
    """The last hidden state of each of the branches' new tokens, in one forward pass.

    With `memory` the branches may hang on nodes of earlier passes, and the states are kept there
    as "hidden". Without it they must be a whole tree, in the order in which it was built.
    """
    device = model.device
    tokens = torch.tensor([token for branch in branches for token in branch.tokens], device=device)
    nodes = torch.from_numpy(np.concatenate([b.path[b.start :] for b in branches])).to(device)
    positions = np.concatenate([np.arange(b.start, len(b.path)) for b in branches])
    looks_up = memory is not None and is_cpu_float(model)
    paths = [b.path for b in takewhile(lambda b: looks_up and len(b.tokens) == 1, branches)]
    blocks = make_blocks(branches[len(paths) :], device)
    with _tree_attention_in(model):
        hidden: Tensor = model.base_model(
            input_ids=tokens[None],
            position_ids=torch.from_numpy(positions).to(device)[None],
            use_cache=False,
            tree_pass=_Pass(nodes, paths, blocks, memory),
        ).last_hidden_state[0]
    if memory is not None:
        memory.write("hidden", nodes, hidden)
    return hidden


@contextmanager
def _tree_attention_in(model: Any) -> Iterator[None]:
    """Outside this block the model stays a stock one."""
    stock = model.config._attn_implementation
    model.config._attn_implementation = _IMPLEMENTATION
    try:
        yield
    finally:
        model.config._attn_implementation = stock


def _tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_pass: _Pass,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("its attention scores are capped or biased")
    if "sliding_window" not in options and getattr(module.config, "sliding_window", None):
        raise NotImplementedError("its layers do not say which have a sliding window")
    # [1, heads, tokens, size] to [tokens, heads, size]
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if tree_pass.memory is not None:
        key = tree_pass.memory.write((module.layer_idx, "key"), tree_pass.nodes, key)
        value = tree_pass.memory.write((module.layer_idx, "value"), tree_pass.nodes, value)
    window, paths, parts = options.get("sliding_window"), tree_pass.paths, []
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    if paths:
        if (kind := (query.shape[1], key.shape[1], window)) not in tree_pass.lookups:
            tree_pass.lookups[kind] = make_lookups(paths, key, query.shape[1], window)
        parts.append(look_up(tree_pass.lookups[kind], query[: len(paths)], key, value, scaling))
        query = query[len(paths) :]
    if tree_pass.blocks:
        parts.append(BlockAttention.apply(query, key, value, tree_pass.blocks, scaling, window))
    return (torch.cat(parts) if len(parts) > 1 else parts[0])[None], None


AttentionInterface.register(_IMPLEMENTATION, _tree_attention)
