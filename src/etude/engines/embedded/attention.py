"""Tree attention, in which a token sees only its ancestors, and whether a model can use it."""

import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from etude.engines.embedded.block_attention import AttentionBlock, BlockAttention, make_blocks
from etude.engines.embedded.kernels import is_cpu_float
from etude.engines.embedded.tree import Branch, NodeIds, TokenTree, by_root, shared_trunk

_IMPLEMENTATION = "etude_tree"
_TREE_LAYERS = {"full_attention", "sliding_attention"}
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.5}

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


@dataclass(frozen=True)
class DecodeKVIndex:
    """The keys that a decoding step reads in place: those that all rows see, and each row's own."""

    trunk: Tensor | slice
    # A sparse matrix of (row, head) by (node, key head), and its entries' places in a padded one.
    pattern: Tensor
    places: Tensor
    width: int


def _decode_index(
    paths: Sequence[NodeIds], keys: Tensor, heads: int, window: int | None
) -> DecodeKVIndex:
    capacity, key_heads, _ = keys.shape
    trunk = paths[0][:0] if window else shared_trunk(paths)
    tails = [np.sort(path[-window:] if window else path[len(trunk) :]) for path in paths]
    key_head = np.arange(heads)[:, None] // (heads // key_heads)
    columns = np.concatenate([(tail * key_heads + key_head).ravel() for tail in tails])
    lengths = np.repeat([len(tail) for tail in tails], heads)
    starts, width = np.concatenate([[0], lengths.cumsum()]), len(trunk) + int(lengths.max())
    shifts = np.arange(len(lengths)) * width + len(trunk) - starts[:-1]
    rows, entries = torch.from_numpy(starts), torch.from_numpy(columns)
    zeros, shape = torch.zeros(len(columns)), (len(lengths), capacity * key_heads)
    pattern = torch.sparse_csr_tensor(rows, entries, zeros, shape, check_invariants=False)
    places = torch.from_numpy(np.arange(len(columns)) + np.repeat(shifts, lengths))
    return DecodeKVIndex(_as_slice_if_unbroken(trunk), pattern, places, width)


def _as_slice_if_unbroken(nodes: NodeIds) -> Tensor | slice:
    first = int(nodes[0]) if len(nodes) else 0
    is_unbroken = (np.diff(nodes) == 1).all()
    return slice(first, first + len(nodes)) if is_unbroken else torch.from_numpy(nodes)


def _decode_attention(
    indexes: DecodeKVIndex, query: Tensor, keys: Tensor, values: Tensor, scale: float
) -> Tensor:
    """Attention for one new token a branch. All tensors are [rows or nodes, heads, size]."""
    (rows, heads, size), key_heads, pattern = query.shape, keys.shape[1], indexes.pattern
    query = (query * scale).contiguous()
    scores = query.new_full((rows, key_heads, heads // key_heads, indexes.width), -torch.inf)
    own = torch.sparse.sampled_addmm(pattern, query.view(-1, size), keys.view(-1, size).T, beta=0)
    scores.view(-1).index_copy_(0, indexes.places, own.values())
    trunk_keys, trunk_values = keys[indexes.trunk], values[indexes.trunk]
    grouped, shared = query.view(rows, key_heads, -1, size), len(trunk_keys)
    scores[..., :shared] = torch.einsum("rkgs,nks->rkgn", grouped, trunk_keys)
    weights = scores.softmax(-1)
    output = torch.nn.functional.embedding_bag(
        pattern.col_indices(),
        values.flatten(0, 1),
        pattern.crow_indices(),
        mode="sum",
        per_sample_weights=weights.view(-1).index_select(0, indexes.places),
        include_last_offset=True,
    ).view(rows, key_heads, heads // key_heads, -1)
    output += torch.einsum("rkgn,nks->rkgs", weights[..., :shared], trunk_values)
    return output.flatten(1, 2)


class KVCache:
    """Each node's keys, values and hidden state, in rows that are allocated once."""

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
    # The first rows decode one token each, at the end of these paths. The blocks have the others.
    paths: list[list[NodeIds]]  # by root, so that each root's trunk is read once
    blocks: list[AttentionBlock]
    memory: KVCache | None
    indexes: dict[object, DecodeKVIndex] = field(default_factory=dict)


def tree_hidden_states(
    model: Any, branches: Sequence[Branch], memory: KVCache | None = None
) -> Tensor:
    """The last hidden state of each of the branches' new tokens, in one forward pass.

    With `memory` the branches may hang on nodes of earlier passes, and the states are kept there
    as "hidden". Without it they must be a whole tree, in the order in which it was built.
    """
    device = model.device
    tokens = torch.tensor([token for branch in branches for token in branch.tokens], device=device)
    nodes = torch.from_numpy(np.concatenate([b.path[b.start :] for b in branches])).to(device)
    positions = np.concatenate([np.arange(b.start, len(b.path)) for b in branches])
    is_decoding = memory is not None and is_cpu_float(model)
    decoding = list(takewhile(lambda b: is_decoding and len(b.tokens) == 1, branches))
    paths = [[branch.path for branch in run] for run in by_root(decoding)]
    blocks = make_blocks(branches[len(decoding) :], device)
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
    """Switches the model to tree attention. Outside this block it stays a stock one."""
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
    window, parts = options.get("sliding_window"), []
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    for run, paths in enumerate(tree_pass.paths):
        if (kind := (run, query.shape[1], key.shape[1], window)) not in tree_pass.indexes:
            tree_pass.indexes[kind] = _decode_index(paths, key, query.shape[1], window)
        decoding, query = query[: len(paths)], query[len(paths) :]
        parts.append(_decode_attention(tree_pass.indexes[kind], decoding, key, value, scaling))
    if tree_pass.blocks:
        parts.append(BlockAttention.apply(query, key, value, tree_pass.blocks, scaling, window))
    return (torch.cat(parts) if len(parts) > 1 else parts[0])[None], None


AttentionInterface.register(_IMPLEMENTATION, _tree_attention)


def why_tree_unsupported(model: Any) -> str | None:
    """Why the model cannot run on a tree, or None if that matches a plain forward pass."""
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or []) - _TREE_LAYERS:
        return f"it has {', '.join(sorted(others))} layers"
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its position encoding depends on the length of the batch"
    try:
        gap = _probe(model, config.vocab_size)
    except NotImplementedError as error:
        return str(error)
    except (TypeError, AttributeError) as error:
        return f"it does not take a tree's inputs ({error})"
    if not gap <= _TOLERANCE[model.dtype]:
        return f"its log-probabilities on a tree are off by {gap:.2g}"
    return None


@torch.no_grad()
def _probe(model: Any, vocabulary: int) -> float:
    """The largest gap on the second of two branches, which must not see the first.

    Its last token is computed as in decoding.
    """
    tokens = random.Random(0).choices(range(vocabulary), k=12)
    first, second = tokens[:8], tokens[:4] + tokens[8:]
    tree, memory = TokenTree(), KVCache(len(tokens))
    tree_hidden_states(model, [tree.extend(first), tree.extend(second[:-1])], memory)
    tree_hidden_states(model, [last := tree.extend(second)], memory)
    on_tree = model.get_output_embeddings()(memory["hidden"][last.path]).float().log_softmax(-1)
    plain = model(torch.tensor([second], device=model.device), use_cache=False).logits[0]
    return float((on_tree - plain.float().log_softmax(-1)).abs().max())
