"""Whether a model can run on a token tree: by its configuration, then by trying it."""

import random
from typing import Any

import torch

from etude.engines.embedded.attention import NodeMemory, tree_hidden_states
from etude.engines.embedded.tree import TokenTree

_TREE_LAYERS = {"full_attention", "sliding_attention"}
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.5}


def why_no_tree(model: Any) -> str | None:
    """None if the tree gives the log-probabilities of a plain forward pass."""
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
    tree, memory = TokenTree(), NodeMemory(len(tokens))
    tree_hidden_states(model, [tree.extend(first), tree.extend(second[:-1])], memory)
    tree_hidden_states(model, [last := tree.extend(second)], memory)
    on_tree = model.get_output_embeddings()(memory["hidden"][last.path]).float().log_softmax(-1)
    plain = model(torch.tensor([second], device=model.device), use_cache=False).logits[0]
    return float((on_tree - plain.float().log_softmax(-1)).abs().max())
