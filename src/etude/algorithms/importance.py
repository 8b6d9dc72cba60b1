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
        abs(own - sample.logprobs[at])
        for sample in samples
        for at, own in zip(_sampled(sample), scores[sample.sample_id], strict=True)
    )


def reweigh(sample: Sample, scores: Scores, cap: float) -> Sample:
    """Truncated importance weights: the ratio starts at 1, and a weight makes up for the gap.

    The clipped objective is linear in a positive factor, so the advantage can carry it.
    """
    logprobs, advantages = list(sample.logprobs), list(sample.advantages)
    for at, own in zip(_sampled(sample), scores[sample.sample_id], strict=True):
        advantages[at] *= math.exp(min(own - logprobs[at], math.log(cap)))
        logprobs[at] = own
    return replace(sample, logprobs=logprobs, advantages=advantages)


def _sampled(sample: Sample) -> list[int]:
    return [at for at, is_sampled in enumerate(sample.loss_mask) if is_sampled]
