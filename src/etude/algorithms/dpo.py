"""Direct preference optimisation, on pairs of a better and a worse rollout of one task."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from statistics import fmean

from etude.algorithms.grpo import are_tied, groups_of, rewards_of
from etude.schema.records import Credit, Rollout, Sample, TrainingSignal


def choose(rollouts: list[Rollout], usable: Set[str]) -> Credit:
    choices: Credit = {}
    for group in groups_of(r for r in rollouts if r.rollout_id in usable):
        reason = "tied_rewards" if are_tied(rewards_of(group)) else "unpaired"
        choices |= {r.rollout_id: reason if group[1:] else "alone_in_group" for r in group}
        for chosen, rejected in pairs(group):
            choices |= lessons(chosen, rejected)
    return choices


def pairs(rollouts: list[Rollout]) -> Iterator[tuple[Rollout, Rollout]]:
    """In each group the best with the worst, the second with the second worst, and so on."""
    for group in groups_of(rollouts):
        ranked = sorted(group, key=lambda rollout: rollout.reward or 0.0, reverse=True)
        for pair in zip(ranked[: len(ranked) // 2], reversed(ranked), strict=False):
            if not are_tied(rewards_of(pair)):
                yield pair


def lessons(chosen: Rollout, rejected: Rollout) -> Credit:
    return {
        rollout.rollout_id: TrainingSignal(pair_id=chosen.rollout_id, is_chosen=rollout is chosen)
        for rollout in (chosen, rejected)
    }


def linearize(
    samples: Sequence[Sample], scores: Sequence[Sequence[float]], beta: float
) -> tuple[list[Sample], dict[str, float]]:
    """Samples whose weighted likelihood has DPO's gradient at the weights that gave `scores`.

    A pair's loss depends on both sides, which a sharded trainer may never have in one pass.
    """
    margins: dict[str | None, float] = defaultdict(float)
    for sample, now in zip(samples, scores, strict=True):
        gain = math.fsum(now) - math.fsum(sample.at_sampled(sample.logprobs))
        margins[sample.pair_id] += beta * (gain if sample.is_chosen else -gain)
    weighted = []
    for sample in samples:
        slope = beta * math.exp(-_softplus(margins[sample.pair_id]))
        slope *= 1 if sample.is_chosen else -1
        advantages = [slope / weight if weight else 0.0 for weight in sample.loss_weight]
        weighted.append(replace(sample, advantages=advantages))
    return weighted, {
        "loss": fmean(_softplus(-margin) for margin in margins.values()),
        "pair_margin": fmean(margins.values()),
        "pair_accuracy": fmean(margin > 0 for margin in margins.values()),
    }


def _softplus(value: float) -> float:
    return max(value, 0) + math.log1p(math.exp(-abs(value)))
