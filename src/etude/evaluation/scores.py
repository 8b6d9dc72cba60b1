"""Scores and their intervals, over the tasks asked, whatever became of their rollouts."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import comb
from statistics import fmean

from etude.config.plans import EvaluatePlan
from etude.data.fields import family
from etude.schema.design import HoldoutDesign
from etude.schema.records import Json, Rollout, Status, Task, failures_last

# Values that may depend on one another share an inner list. The lists are independent.
Clusters = list[list[float]]
Earned = Sequence[float]  # rewards that the project has seen elsewhere, in training too


@dataclass(frozen=True)
class MeanEstimate:
    """A mean with its 95% confidence interval."""

    mean: float
    low: float
    high: float


def mean_of(clusters: Clusters) -> float:
    return math.fsum(map(math.fsum, clusters)) / sum(map(len, clusters))


def standard_error(clusters: Clusters) -> float:
    """The mean's cluster-robust error, from two or more. With one value in each, the usual one."""
    mean, count = mean_of(clusters), len(clusters)
    squares = math.fsum((math.fsum(values) - mean * len(values)) ** 2 for values in clusters)
    return math.sqrt(squares * count / (count - 1)) / sum(map(len, clusters))


def estimate_mean(clusters: Clusters) -> MeanEstimate:
    """The mean, with Student's t interval."""
    from scipy.special import stdtrit  # late, since most stages import this file and need none

    mean = mean_of(clusters)
    margin = float(stdtrit(len(clusters) - 1, 0.975)) * standard_error(clusters)
    return MeanEstimate(mean, mean - margin, mean + margin)


@dataclass(frozen=True)
class PairedScores:
    """Each task's score on the two sides."""

    before: dict[str, float]
    after: dict[str, float]

    @property
    def gains(self) -> dict[str, float]:
        return {task_id: self.after[task_id] - score for task_id, score in self.before.items()}


def task_scores(rollouts: list[Rollout], unscored: float) -> dict[str, float]:
    """Each task's mean reward, with `unscored` standing in for a missing one."""
    rewards = defaultdict(list)
    for rollout in rollouts:
        rewards[rollout.task_id].append(unscored if rollout.reward is None else rollout.reward)
    return {task_id: fmean(values) for task_id, values in rewards.items()}


def summarize(rollouts: list[Rollout], plan: EvaluatePlan, earned: Earned = ()) -> Json:
    """One version's metrics. A rollout with no reward counts as the worst, here or in `earned`."""
    rollouts = failures_last(rollouts, earned)
    scores = task_scores(rollouts, min(rewards_seen(rollouts, plan.task.failure_reward, earned)))
    return {
        **reward_with_interval(clustered(scores, rollouts, plan.split_by)),
        **pass_rates(rollouts, plan.pass_reward),
        "tasks": len(scores),
        "unscored": sum(rollout.reward is None for rollout in rollouts),
        "statuses": dict(sorted(Counter(rollout.status.value for rollout in rollouts).items())),
        "metrics": reported_metrics(rollouts),
    }


def reward_with_interval(clusters: Clusters) -> dict[str, float]:
    if len(clusters) < 2:
        return {"reward": mean_of(clusters)}
    reward = estimate_mean(clusters)
    return {"reward": reward.mean, "reward_low": reward.low, "reward_high": reward.high}


def pass_rates(rollouts: list[Rollout], pass_reward: float) -> dict[str, float]:
    """The chance that any of k rollouts of a task passes, for powers of 2 and the groups' size."""
    failures: dict[str, list[bool]] = defaultdict(list)
    for rollout in rollouts:
        failures[rollout.group_id].append(rollout.reward is None or rollout.reward < pass_reward)
    size = min(map(len, failures.values()))
    return {
        f"pass_at_{k}": fmean(1 - comb(sum(f), k) / comb(len(f), k) for f in failures.values())
        for k in sorted({*(2**power for power in range(size.bit_length())), size})
    }


def reported_metrics(rollouts: list[Rollout]) -> dict[str, float]:
    """The mean of each of the agent's own metrics, over the rollouts that have it."""
    return _means(_reported(rollouts))


def _reported(rollouts: list[Rollout]) -> dict[str, list[float | None]]:
    """Each metric's value for each rollout.

    One that failed has none, but it was no success, neither overall nor in its task's kind.
    """

    def value(rollout: Rollout, name: str) -> float | None:
        if name in rollout.metrics or rollout.status is Status.SUCCEEDED:
            return rollout.metrics.get(name)
        kinds = (f"success_{kind}" for kind in rollout.task.values() if isinstance(kind, str))
        return 0.0 if name in ("success", *kinds) else None

    names = sorted({name for rollout in rollouts for name in rollout.metrics})
    return {name: [value(rollout, name) for rollout in rollouts] for name in names}


def _means(values: Mapping[str, Sequence[float | None]]) -> dict[str, float]:
    return {name: fmean(v for v in found if v is not None) for name, found in values.items()}


def pair(
    baseline: list[Rollout], candidate: list[Rollout], failure_reward: float, earned: Earned = ()
) -> PairedScores:
    """Pairs the two sides' task scores. A version compared with itself gains nothing.

    A missing reward counts against the candidate: its own as the worst seen, the other's as the
    best.
    """
    both = failures_last(baseline + candidate, earned)
    seen = rewards_seen(both, failure_reward, earned)
    after = task_scores(both[len(baseline) :], min(seen))
    before = after if baseline is candidate else task_scores(both[: len(baseline)], max(seen))
    if before.keys() != after.keys():
        raise ValueError("a paired comparison needs the same tasks on both sides")
    return PairedScores(before, after)


def clustered(values: dict[str, float], rollouts: list[Rollout], split_by: str | None) -> Clusters:
    """Groups a value for each task, by its id, into the tasks' `split_by` families."""
    clusters = defaultdict(list)
    for task_id, fields in {rollout.task_id: rollout.task for rollout in rollouts}.items():
        clusters[family(Task(task_id, fields), split_by)].append(values[task_id])
    return list(clusters.values())


def rewards_seen(
    rollouts: list[Rollout], failure_reward: float, earned: Earned = ()
) -> list[float]:
    return [failure_reward, *earned, *(r.reward for r in rollouts if r.reward is not None)]


@dataclass(frozen=True)
class Evaluation:
    """One target's rollouts on held-out tasks."""

    name: str
    rollouts: list[Rollout]
    reply_tokens: Mapping[str, int]  # the policy's, by rollout id
    cut_off: Set[str] = frozenset()  # tasks on which a reply met a limit that nobody chose
    # On traffic, by rollout id: an id of what it said. Its reward is then only a lower bound.
    replies: Mapping[str, str] | None = None
    prompt_tokens: Mapping[str, int] = field(default_factory=dict)  # the policy's, by rollout id

    def only(self, design: HoldoutDesign) -> "Evaluation":
        """The evaluation on the even sample alone."""
        extras = set(design.extras)
        return replace(self, rollouts=[r for r in self.rollouts if r.task_id not in extras])

    @cached_property
    def values(self) -> Mapping[str, Sequence[float | None]]:
        """All that a guard can name, with a value for each rollout."""
        runs = self.rollouts
        replied = [self.reply_tokens.get(r.rollout_id, 0) for r in runs]
        read = [self.prompt_tokens.get(r.rollout_id, 0) for r in runs]
        # An agent's own metric of such a name stays the one that is meant.
        costs: dict[str, Sequence[float]] = {
            "tokens": [*map(operator.add, read, replied)],
            "latency": [
                r.ended_at - r.started_at if r.ended_at and r.started_at else 0 for r in runs
            ],
        }
        errors = [float(r.status is not Status.SUCCEEDED or r.reward is None) for r in runs]
        return {**costs, **_reported(runs), "error_rate": errors, "length": replied}

    @property
    def measures(self) -> dict[str, float]:
        return _means(self.values)


@dataclass(frozen=True)
class GainBounds:
    """The two readings of the feedback that are least and most in a candidate's favour."""

    worst: PairedScores
    best: PairedScores

    @classmethod
    def between(cls, baseline: Evaluation, candidate: Evaluation) -> "GainBounds":
        """Where both said the same, neither gains, whatever the reply was worth."""
        rivals = {(r.task_id, r.seed): r for r in baseline.rollouts}
        said, rival_said = candidate.replies or {}, baseline.replies or {}
        rows = defaultdict(list)
        for own in candidate.rollouts:
            rival = rivals[own.task_id, own.seed]
            (low, high), (rival_low, rival_high) = _score_range(own), _score_range(rival)
            high = low if own.metrics.get("abandoned") else high
            # Also if both were refused the request, which the agent scores as unknown.
            is_scored = own.reward is not None and rival.reward is not None
            is_alike = is_scored and said.get(own.rollout_id) == rival_said.get(rival.rollout_id)
            rows[own.task_id].append((low,) * 4 if is_alike else (rival_high, low, rival_low, high))
        columns = [
            {name: fmean(r[at] for r in found) for name, found in rows.items()} for at in range(4)
        ]
        return cls(PairedScores(*columns[:2]), PairedScores(*columns[2:]))


def _score_range(rollout: Rollout) -> tuple[float, float]:
    low = rollout.reward or 0.0
    return low, low + rollout.metrics.get("unknown", 1.0)
