"""Log-probabilities of the sampled tokens in a few samples, with their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from etude.engines.embedded.attention import tree_hidden_states
from etude.engines.embedded.distribution import score
from etude.engines.embedded.tree import Nodes, TokenTree
from etude.schema.records import Sample

_LOGITS_AT_ONCE = 2**24


def sampled(samples: Sequence[Sample], column: str) -> Any:
    """A column's values at the sampled tokens, sample after sample."""
    return np.concatenate([np.array(getattr(s, column))[np.array(s.loss_mask)] for s in samples])


def tree_scores(model: Any, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies. Each distinct prefix is computed once."""
    tree = TokenTree()
    branches = [tree.extend(sample.input_ids[:-1]) for sample in samples]
    hidden = tree_hidden_states(model, branches)
    return _score(
        samples, [branch.path for branch in branches], hidden, model.get_output_embeddings()
    )


def plain_scores(model: Any, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    """The same from rows padded on the right, where no causal model can see the padding."""
    rows = [torch.tensor(sample.input_ids[:-1]) for sample in samples]
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
    logits = model(input_ids=padded, use_cache=False).logits.flatten(0, 1)
    paths = [at * padded.shape[1] + np.arange(len(row)) for at, row in enumerate(rows)]
    return _score(samples, paths, logits, torch.nn.Identity())


def _score(
    samples: Sequence[Sample], paths: list[Nodes], states: Tensor, head: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Runs `head` only where there is a loss, once for each distinct node and setting."""
    nodes = [path[np.array(s.loss_mask[1:])] for s, path in zip(samples, paths, strict=True)]
    wanted = [np.concatenate(nodes), sampled(samples, "temperature"), sampled(samples, "top_p")]
    distinct, inverse = np.unique(np.stack(wanted, axis=1), axis=0, return_inverse=True)
    node, temperature, top_p = torch.from_numpy(distinct).to(states.device).unbind(1)
    rows = torch.from_numpy(inverse).to(states.device)
    tokens = torch.from_numpy(sampled(samples, "input_ids")).to(states.device)
    size = max(1, _LOGITS_AT_ONCE // getattr(head, "out_features", states.shape[1]))

    def score_chunk(hidden: Tensor, start: int, members: Tensor) -> tuple[Tensor, Tensor]:
        part = slice(start, start + size)
        return score(
            head(hidden),
            temperature[part].float(),
            top_p[part].float(),
            rows[members] - start,
            tokens[members],
        )

    chunks = states.index_select(0, node.long()).split(size)
    members = [torch.where(rows // size == at)[0] for at in range(len(chunks))]
    # Only the last chunk's logits are kept for the backward pass; the others are made again.
    results = [
        checkpoint(score_chunk, chunk, at * size, members[at], use_reentrant=False)
        for at, chunk in enumerate(chunks[:-1])
    ]
    results.append(score_chunk(chunks[-1], (len(chunks) - 1) * size, members[-1]))
    order = torch.cat(members).argsort()
    logprobs, entropy = (
        torch.cat(parts).index_select(0, order) for parts in zip(*results, strict=True)
    )
    return logprobs, entropy
