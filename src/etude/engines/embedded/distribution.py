"""The distribution that a token is sampled from. The sampler and the trainer share it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.schema.records import Sample
from etude.schema.sampling import LogitControls

# Just under 1, by more than a product can round away.
_HIGHEST_DRAW = 1 - 1e-12
_STRETCH = 256


class Step(NamedTuple):
    """One token's place in a reply that has logit controls."""

    controls: LogitControls
    mask: bytes | None  # the grammar's
    ids: Sequence[int]
    start: int  # of the reply, in `ids`
    end: int  # of what comes before the token


# One for each row of logits, or none at all if no row has controls.
Steps = Sequence[Step | None]


def steps_of(samples: Sequence[Sample]) -> Steps:
    """The step of each sampled token, sample after sample."""
    if not any(sample.controls for sample in samples):
        return []
    found: list[Step | None] = []
    for sample in samples:
        steps: list[Step | None] = [None] * len(sample.input_ids)
        for reply in sample.controls:
            controls, start = LogitControls.from_json(reply), reply["start"]
            for at in range(start, reply["end"]):
                mask = sample.masks[at] if controls.grammar else None
                steps[at] = Step(controls, mask, sample.input_ids, start, at)
        found += sample.at_sampled(steps)
    return found


def forbidden(steps: Steps, logits: Tensor) -> Tensor | None:
    """Marks the tokens that each row's grammar rules out."""
    if not (masks := {row: step.mask for row, step in enumerate(steps) if step and step.mask}):
        return None
    allowed = np.ones(logits.shape, np.uint8)
    for row, mask in masks.items():
        # A model may have more logits than its tokenizer has tokens, and `count` rules those out.
        bits = np.frombuffer(mask, np.uint8)
        allowed[row] = np.unpackbits(bits, count=logits.shape[1], bitorder="little")
    return torch.from_numpy(allowed == 0).to(logits.device)


def controlled(logits: Tensor, steps: Steps) -> Tensor:
    """The logits after each row's bias, penalties and grammar."""
    if any(step and (step.controls.logit_bias or step.controls.penalizes) for step in steps):
        rows = zip(logits.float(), steps, strict=True)
        logits = torch.stack([_penalized(row, step) if step else row for row, step in rows])
    ruled_out = forbidden(steps, logits)
    return logits if ruled_out is None else logits.masked_fill(ruled_out, -torch.inf)


def _penalized(logits: Tensor, step: Step) -> Tensor:
    controls = step.controls

    def ids(tokens: Sequence[int]) -> Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=logits.device)

    if controls.logit_bias:
        tokens, biases = zip(*controls.logit_bias, strict=True)
        logits = logits.index_add(0, ids(tokens), logits.new_tensor(biases))
    if (penalty := controls.repetition_penalty) != 1:
        is_seen = ids(step.ids[: step.end]).bincount(minlength=len(logits)) > 0
        lowered = torch.where(logits > 0, logits / penalty, logits * penalty)
        logits = torch.where(is_seen, lowered, logits)
    counts = ids(step.ids[step.start : step.end]).bincount(minlength=len(logits))
    return logits - controls.frequency_penalty * counts - controls.presence_penalty * (counts > 0)


def scale(logits: Tensor, temperature: Tensor) -> Tensor:
    return logits.float() if bool((temperature == 1).all()) else logits / temperature[:, None]


def kept_tokens(scaled: Tensor, top_p: Tensor, steps: Steps) -> Tensor | None:
    """Marks what min-p, top-k and top-p leave of each row, in that order. Ties stay together."""
    scaled, kept = scaled.detach(), None
    limits = [(step.controls.min_p, step.controls.top_k) if step else (0, 0) for step in steps]
    if any(map(any, limits)):
        min_p, top_k = (scaled.new_tensor(column) for column in zip(*limits, strict=True))
        likeliest = scaled.topk(int(top_k.max().clamp(1, scaled.shape[1]))).values
        last = (top_k.long() - 1).clamp(0, likeliest.shape[1] - 1)
        kth = likeliest.gather(1, last[:, None])[:, 0].masked_fill(top_k == 0, -torch.inf)
        kept = scaled >= kth.maximum(likeliest[:, 0] + min_p.log())[:, None]
        scaled = scaled.masked_fill(~kept, -torch.inf)
    if bool((top_p >= 1).all()):
        return kept
    ordered = scaled.sort(descending=True).values
    mass = ordered.softmax(-1).double().cumsum(-1)
    last = (mass < top_p[:, None]).sum(-1, keepdim=True).clamp(max=scaled.shape[1] - 1)
    nucleus = (scaled >= ordered.gather(1, last)) | (top_p >= 1)[:, None]
    return nucleus if kept is None else nucleus & kept


def _warped(logits: Tensor, temperature: Tensor, top_p: Tensor, steps: Steps) -> Tensor:
    scaled = scale(logits, temperature)
    kept = kept_tokens(scaled, top_p, steps)
    return scaled if kept is None else scaled.masked_fill(~kept, -torch.inf)


def draw(
    logits: Tensor,
    settings: Sequence[tuple[float, float]],
    rows: Sequence[int],
    uniforms: Sequence[float],
    steps: Steps = (),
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
    logits = controlled(logits, steps)
    tokens = logits.argmax(-1)[row] if bool(greedy.any()) else torch.zeros_like(row)
    if bool(greedy.all()):
        return tokens.tolist(), [0.0] * len(rows)
    chances = _warped(logits, temperature.masked_fill(greedy, 1), top_p, steps).softmax(-1)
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
    logits: Tensor, temperature: float, top_p: float, count: int, step: Step | None = None
) -> list[tuple[int, float]]:
    """Up to `count` tokens that one row could draw, with their log-probabilities."""
    row = controlled(logits[None], [step])
    if temperature == 0:
        return [(int(row.argmax()), 0.0)]
    settings = torch.tensor([[temperature], [top_p]], device=logits.device)
    scaled = _warped(row, settings[0], settings[1], [step])
    logprobs, tokens = scaled[0].log_softmax(-1).topk(min(count, len(logits)))
    possible = logprobs.isfinite()
    return list(zip(tokens[possible].tolist(), logprobs[possible].tolist(), strict=True))


def score(
    logits: Tensor,
    temperature: Tensor,
    top_p: Tensor,
    rows: Tensor,
    tokens: Tensor,
    steps: Steps = (),
) -> tuple[Tensor, Tensor]:
    """The log-probability of `tokens[i]` on row `rows[i]`, and that row's entropy before any cut.

    A token that updates have pushed past top-p, top-k or min-p is scored as if it were still
    within, so that its log-probability stays finite.
    """
    scaled = scale(controlled(logits, steps), temperature)
    logprobs = scaled.log_softmax(-1)
    # What a grammar rules out would add 0 times infinity.
    finite = logprobs.masked_fill(logprobs.isinf(), 0) if steps else logprobs
    entropy = -(logprobs.exp() * finite).sum(-1).index_select(0, rows)
    # index_select, because the gradient of plain indexing is summed in no fixed order.
    chosen = logprobs.flatten().index_select(0, rows * logits.shape[1] + tokens)
    if (kept := kept_tokens(scaled, top_p, steps)) is not None:
        mass = logprobs.masked_fill(~kept, -torch.inf).logsumexp(-1).index_select(0, rows)
        chosen = chosen - torch.where(kept[rows, tokens], mass, torch.logaddexp(mass, chosen))
    return chosen, entropy
