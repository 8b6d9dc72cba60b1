"""Keeps a failure from scoring better than a success, as it would where rewards are costs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from etude.schema.records import Rollout

_BELOW = 0.1  # so that a failure loses to the worst success, and does not tie with it


def extremes(rollouts: Iterable[Rollout], earlier: Iterable[float] = ()) -> list[float]:
    """The lowest and the highest reward of a success, if there was one."""
    earned = [r.reward for r in rollouts if r.reward is not None and not r.status.is_policy_failure]
    earned += earlier
    return [min(earned), max(earned)] if earned else []


def failures_last(rollouts: Sequence[Rollout], earned: Iterable[float] = ()) -> list[Rollout]:
    """The rollouts, with one reward for all failures, under any success here or in `earned`."""
    given = [r.reward for r in rollouts if r.reward is not None and r.status.is_policy_failure]
    if not given:
        return list(rollouts)
    reward = min(given)
    if (lowest := min(extremes(rollouts, earned), default=reward)) < reward:
        reward = lowest - _BELOW * abs(lowest)
    return [replace(r, reward=reward) if r.status.is_policy_failure else r for r in rollouts]
