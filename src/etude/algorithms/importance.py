"""Compares the sampler's log-probabilities with the trainer's for the same weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from etude.schema.records import Sample

# By sample id, the trainer's log-probability of each sampled token before the round's first step.
Scores = Mapping[str, Sequence[float]]


def sampler_gap(samples: Sequence[Sample], scores: Scores) -> float:
    return fmean(
        abs(own - sampled)
        for sample in samples
        for sampled, own in zip(
            sample.at_sampled(sample.logprobs), scores[sample.sample_id], strict=True
        )
    )


def reweigh(sample: Sample, scores: Scores, cap: float) -> Sample:
    """Truncated importance weights: the ratio starts at 1, and a weight makes up for the gap.

    The clipped objective is linear in a positive factor, so the advantage can carry it.
    """
    logprobs = sample.spread(scores[sample.sample_id])
    advantages = [
        advantage * math.exp(min(own - sampled, math.log(cap)))
        for advantage, own, sampled in zip(
            sample.advantages, logprobs, sample.logprobs, strict=True
        )
    ]
    return replace(sample, logprobs=logprobs, advantages=advantages)
