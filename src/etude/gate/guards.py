"""What must not get worse: guarded metrics, and a champion's reward after its promotion."""

from collections.abc import Iterator
from dataclasses import dataclass

from etude.config.settings import GateSettings, GuardSettings
from etude.evaluation.scores import Evaluation, clustered, estimate_mean, rewards_seen, task_scores
from etude.schema.errors import suggest
from etude.schema.records import failures_last

# Rates that differ by exactly the limit must not fail by rounding.
_ROUNDING = 1e-9
_NOT_RELATIVE = dict.fromkeys(("max_rise", "max_drop", "max_ratio"))


@dataclass(frozen=True)
class GuardCheck:
    """One guarded metric on both sides, and how it breaks its limit if it does."""

    metric: str
    baseline: float | None
    candidate: float | None
    breach: str | None  # in words


def check_guards(
    guards: dict[str, GuardSettings | None], baseline: Evaluation, candidate: Evaluation
) -> list[GuardCheck]:
    """Checks each guard. A metric that was not reported breaches it: nothing shows it holds."""
    before, after = baseline.measures, candidate.measures
    checks = []
    for metric, guard in guards.items():
        if guard is None:
            continue
        breach: str | None
        if metric not in after:
            breach = f"{candidate.name} reported no '{metric}'. {suggest(metric, after)[:-1]}"
        elif metric not in before and guard.is_relative:
            breach = f"{baseline.name} reported no '{metric}' to compare with"
        else:
            breach = next(_breaches(metric, guard, before.get(metric, 0.0), after[metric]), None)
        checks.append(GuardCheck(metric, before.get(metric), after.get(metric), breach))
    return checks


def _breaches(metric: str, guard: GuardSettings, before: float, after: float) -> Iterator[str]:
    change = f"{metric} went from {before:.3g} to {after:.3g}"
    if guard.min is not None and after < guard.min - _ROUNDING:
        yield f"{metric} is {after:.3g}, under its min of {guard.min:g}"
    if guard.max is not None and after > guard.max + _ROUNDING:
        yield f"{metric} is {after:.3g}, over its max of {guard.max:g}"
    if guard.max_rise is not None and after - before > guard.max_rise + _ROUNDING:
        yield f"{change}, past its max_rise of {guard.max_rise:g}"
    if guard.max_drop is not None and before - after > guard.max_drop + _ROUNDING:
        yield f"{change}, past its max_drop of {guard.max_drop:g}"
    # An endpoint that counts no tokens has a length of 0, of which there is no ratio.
    if guard.max_ratio is not None and before > 0 and after / before > guard.max_ratio + _ROUNDING:
        yield f"{change}, past its max_ratio of {guard.max_ratio:g}"


@dataclass(frozen=True)
class RegressionCheck:
    """A version's score now against its score at its promotion, on the same tasks."""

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
    """Finds a fall: a whole 95% interval more than the margin below 0, or a guard that fails."""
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
