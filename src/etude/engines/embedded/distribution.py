"""The distribution that a token is sampled from. The sampler and the trainer share it."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Just under 1, by more than a product can round away.
_HIGHEST_DRAW = 1 - 1e-12
_STRETCH = 256


def scale(logits: Tensor, temperature: Tensor) -> Tensor:
    return logits.float() if bool((temperature == 1).all()) else logits / temperature[:, None]


def nucleus(scaled: Tensor, top_p: Tensor) -> Tensor | None:
    """Marks each row's fewest likeliest tokens that reach `top_p`, and any that tie with them."""
    if bool((top_p >= 1).all()):
        return None
    scaled = scaled.detach()
    ordered = scaled.sort(descending=True).values
    mass = ordered.softmax(-1).double().cumsum(-1)
    last = (mass < top_p[:, None]).sum(-1, keepdim=True).clamp(max=scaled.shape[1] - 1)
    return (scaled >= ordered.gather(1, last)) | (top_p >= 1)[:, None]


def _warped(logits: Tensor, temperature: Tensor, top_p: Tensor) -> Tensor:
    scaled = scale(logits, temperature)
    kept = nucleus(scaled, top_p)
    return scaled if kept is None else scaled.masked_fill(~kept, -torch.inf)


def draw(
    logits: Tensor,
    settings: Sequence[tuple[float, float]],
    rows: Sequence[int],
    uniforms: Sequence[float],
) -> tuple[list[int], list[float]]:
    """Tokens and their log-probabilities: draw i inverts `uniforms[i]` on row `rows[i]`.

    `settings` holds each row's temperature and top-p. At temperature 0 the choice is certain.
    """
    device = logits.device
    temperature, top_p = torch.tensor(settings, device=device).unbind(1)
    row = torch.tensor(rows, device=device)
    greedy = temperature == 0
    if not bool(logits.amax(-1).isfinite().all()):
        raise FloatingPointError("the model's logits are not finite")
    tokens = logits.argmax(-1)[row] if bool(greedy.any()) else torch.zeros_like(row)
    if bool(greedy.all()):
        return tokens.tolist(), [0.0] * len(rows)
    chances = _warped(logits, temperature.masked_fill(greedy, 1), top_p).softmax(-1)
    drawn = _invert(chances, row, torch.tensor(uniforms, dtype=torch.float64, device=device))
    return (
        torch.where(greedy[row], tokens, drawn).tolist(),
        chances[row, drawn].log().masked_fill(greedy[row], 0).tolist(),
    )


def _invert(chances: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
    """Finds a stretch of tokens and then one in it, which saves a running sum over them all."""
    if spare := -chances.shape[1] % _STRETCH:
        chances = torch.nn.functional.pad(chances, (0, spare))
    stretches = chances.unflatten(1, (-1, _STRETCH))
    stretch, uniforms = _locate(stretches.sum(-1)[rows], uniforms)
    return stretch * _STRETCH + _locate(stretches[rows, stretch], uniforms)[0]


def _locate(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The column that each row's uniform falls in, and how far into it."""
    ladder = torch.nn.functional.pad(masses.cumsum(-1, dtype=torch.float64), (1, 0))
    heights = uniforms[:, None] * _HIGHEST_DRAW * ladder[:, -1:]
    above = torch.searchsorted(ladder, heights, right=True)
    low, high = ladder.gather(1, above - 1), ladder.gather(1, above)
    return above[:, 0] - 1, ((heights - low) / (high - low))[:, 0]


def likeliest(
    logits: Tensor, temperature: float, top_p: float, count: int
) -> list[tuple[int, float]]:
    """Up to `count` tokens that one row could draw, with their log-probabilities."""
    if temperature == 0:
        return [(int(logits.argmax()), 0.0)]
    scaled = _warped(logits[None], *torch.tensor([[temperature], [top_p]], device=logits.device))
    logprobs, tokens = scaled[0].log_softmax(-1).topk(min(count, len(logits)))
    possible = logprobs.isfinite()
    return list(zip(tokens[possible].tolist(), logprobs[possible].tolist(), strict=True))


def score(
    logits: Tensor, temperature: Tensor, top_p: Tensor, rows: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """The log-probability of `tokens[i]` on row `rows[i]`, and that row's entropy before top-p.

    A token that updates have pushed out of the nucleus is scored as a member, so that its
    log-probability stays finite.
    """
    scaled = scale(logits, temperature)
    logprobs = scaled.log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs).sum(-1).index_select(0, rows)
    # index_select, because the gradient of plain indexing is summed in no fixed order.
    chosen = logprobs.flatten().index_select(0, rows * logits.shape[1] + tokens)
    if (kept := nucleus(scaled, top_p)) is not None:
        mass = logprobs.masked_fill(~kept, -torch.inf).logsumexp(-1).index_select(0, rows)
        chosen = chosen - torch.where(kept[rows, tokens], mass, torch.logaddexp(mass, chosen))
    return chosen, entropy
