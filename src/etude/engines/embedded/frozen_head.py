"""Scores tokens through an output head that is not trained, without keeping or remaking logits."""

from typing import Any

import torch
from torch import Tensor

from etude.engines.embedded.linear import product

# Further down probabilities would be denormal numbers, which processors multiply slowly.
_LOWEST_LOGIT = -60.0


def is_frozen_head(head: Any) -> bool:
    if type(head) is not torch.nn.Linear or head.bias is not None:
        return False
    return head.weight.dtype == torch.float32 and not head.weight.requires_grad


def score_frozen(
    weight: Tensor, hidden: Tensor, temperature: Tensor, rows: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """As `score` with no top-p, but the entropy has no gradient, and is 0 if nothing has one.

    A log-probability's slope is its token's row of the head less the row that is expected, so the
    forward pass can give it at once.
    """
    scaled = hidden / temperature[:, None]
    with torch.no_grad():
        logits = product(scaled, weight)
        highest = logits.amax(-1, keepdim=True)
        chosen = logits.sub_(highest)[rows, tokens]
        total = logits.clamp_(min=_LOWEST_LOGIT).exp_().sum(-1, keepdim=True)
        logprobs = chosen - total.log()[rows, 0]
        if not scaled.requires_grad:
            return logprobs, torch.zeros_like(logprobs)
        expected = product(logits, weight.T).div_(total)
        entropy = (highest + total.log())[:, 0] - (expected * scaled).sum(-1)
        slope = weight[tokens] - expected[rows]
    change = (scaled - scaled.detach()).index_select(0, rows)
    return logprobs + (slope * change).sum(-1), entropy[rows].clamp(min=0)
