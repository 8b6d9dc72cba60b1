"""GRPO: a rollout is good if it scored higher than the others on the same task."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, stdev

from etude.schema.records import Rollout

# Rewards this close differ by float32 rounding, which dividing by their spread would blow up.
_TIE_TOLERANCE = 1e-6
_EPSILON = 1e-6


def advantages(rollouts: Iterable[Rollout]) -> dict[str, float]:
    """By rollout id. Each rollout has one vote in its group, and one with no reward has none."""
    groups: dict[str, dict[str, float]] = defaultdict(dict)
    for rollout in rollouts:
        if rollout.reward is not None:
            groups[rollout.group_id][rollout.rollout_id] = rollout.reward
    return {
        rollout_id: advantage
        for group in groups.values()
        for rollout_id, advantage in zip(group, _standardize(list(group.values())), strict=True)
    }


def _standardize(rewards: list[float]) -> list[float]:
    if max(rewards) - min(rewards) <= _TIE_TOLERANCE * max(1.0, *map(abs, rewards)):
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards)
    return [(reward - mean) / (spread + _EPSILON) for reward in rewards]
