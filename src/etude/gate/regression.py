"""Whether a version does worse now than it did, on the same tasks."""

from dataclasses import dataclass

from etude.config.settings import GateSettings
from etude.evaluation.scores import Evaluation, clustered, estimate_mean, rewards_seen, task_scores
from etude.gate.guards import check_guards
from etude.schema.rewards import failures_last

_ROUNDING = 1e-9
_NOT_RELATIVE = dict.fromkeys(("max_rise", "max_drop", "max_ratio"))


@dataclass(frozen=True)
class RegressionCheck:
    promoted_reward: float
    change: float
    change_low: float
    change_high: float
    fallen: str | None  # how, in words


def compare_with_past(
    past: Evaluation,
    now: Evaluation,
    gate: GateSettings,
    failure_reward: float,
    split_by: str | None,
) -> RegressionCheck:
    """It has fallen if the whole 95% interval is more than the margin below 0, or a guard fails."""
    both, count = failures_last(past.rollouts + now.rollouts), len(past.rollouts)
    worst = min(rewards_seen(both, failure_reward))
    before, after = task_scores(both[:count], worst), task_scores(both[count:], worst)
    changes = {task_id: after[task_id] - before[task_id] for task_id in before}
    change = estimate_mean(clustered(changes, now.rollouts, split_by))
    was = sum(before.values()) / len(before)
    # A metric that is newer than the promotion can only be held to its own limits.
    guards = {
        metric: guard if metric in past.measures else guard.model_copy(update=_NOT_RELATIVE)
        for metric, guard in gate.guards.items()
        if guard
    }
    findings = [check.breach for check in check_guards({**guards}, past, now) if check.breach]
    if change.high < -gate.margin - _ROUNDING:
        findings.insert(
            0,
            f"its reward went from {was:.3f} to {was + change.mean:.3f} (95% interval of the "
            f"change {change.low:+.3f} to {change.high:+.3f})",
        )
    return RegressionCheck(was, change.mean, change.low, change.high, "; ".join(findings) or None)
