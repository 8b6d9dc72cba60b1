"""Scores whose denominator is the tasks asked, whatever became of their rollouts."""

from collections import Counter, defaultdict
from statistics import fmean

from etude.evaluate.intervals import Estimate, estimate_mean
from etude.schema.records import Json, Rollout


def task_scores(rollouts: list[Rollout], unscored: float) -> dict[str, float]:
    """Each task's mean reward, with `unscored` standing in for a missing one."""
    rewards = defaultdict(list)
    for rollout in rollouts:
        rewards[rollout.task_id].append(unscored if rollout.reward is None else rollout.reward)
    return {task_id: fmean(values) for task_id, values in rewards.items()}


def summarize(rollouts: list[Rollout], failure_reward: float) -> Json:
    """One version's metrics. A rollout with no reward counts as the worst that was seen."""
    scores = task_scores(rollouts, min(_rewards(rollouts, failure_reward)))
    reported = defaultdict(list)
    for rollout in rollouts:
        for name, value in rollout.metrics.items():
            reported[name].append(value)
    return {
        "reward": fmean(scores.values()),
        "tasks": len(scores),
        "unscored": sum(rollout.reward is None for rollout in rollouts),
        "statuses": dict(sorted(Counter(rollout.status.value for rollout in rollouts).items())),
        "metrics": {name: fmean(values) for name, values in sorted(reported.items())},
    }


def compare(
    baseline: list[Rollout], candidate: list[Rollout], failure_reward: float
) -> tuple[float, float, Estimate]:
    """Both mean rewards and the gain, paired by task.

    A missing reward counts against the candidate on either side: its own as the worst reward
    seen, the baseline's as the best. A version compared with itself gains nothing.
    """
    seen = _rewards(baseline + candidate, failure_reward)
    after = task_scores(candidate, min(seen))
    before = after if baseline is candidate else task_scores(baseline, max(seen))
    if before.keys() != after.keys():
        raise ValueError("a paired comparison needs the same tasks on both sides")
    gain = estimate_mean([after[task_id] - before[task_id] for task_id in before])
    return fmean(before.values()), fmean(after.values()), gain


def _rewards(rollouts: list[Rollout], failure_reward: float) -> list[float]:
    return [failure_reward, *(r.reward for r in rollouts if r.reward is not None)]
