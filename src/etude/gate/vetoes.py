"""What must not get worse, whatever is gained on the whole: guarded metrics, and each slice."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from etude.config.gate import GateSettings, GuardSettings
from etude.config.plans import EvaluatePlan
from etude.data.slices import ARRIVAL, is_called
from etude.evaluation import scores
from etude.schema.design import SliceTasks
from etude.schema.errors import suggest
from etude.schema.records import failures_last

# Rates that differ by exactly the limit must not fail by rounding.
_ROUNDING = 1e-9
_NOT_RELATIVE = dict.fromkeys(("max_rise", "max_drop", "max_ratio"))

FALSE_VETOES = 0.1  # at most, if no slice is worse
_GUESSING = 0.25
_KEPT_OF_A_GUESS = 0.6
_STEPS = 20  # a gain's size is rounded to so many
_TIE = 1e-9
_LONGEST_NAME = 60


@dataclass(frozen=True)
class GuardCheck:
    """One guarded metric on both sides, and how it breaks its limit if it does."""

    metric: str
    baseline: float | None
    candidate: float | None
    breach: str | None  # in words


def check_guards(
    guards: dict[str, GuardSettings | None],
    baseline: scores.Evaluation,
    candidate: scores.Evaluation,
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
    past: scores.Evaluation, now: scores.Evaluation, gate: GateSettings, plan: EvaluatePlan
) -> RegressionCheck:
    """Finds a fall: a whole 95% interval more than the margin below 0, or a guard that fails."""
    both, count = failures_last(past.rollouts + now.rollouts), len(past.rollouts)
    worst = min(scores.rewards_seen(both, plan.task.failure_reward))
    before, after = (scores.task_scores(side, worst) for side in (both[:count], both[count:]))
    changes = {task_id: after[task_id] - before[task_id] for task_id in before}
    change = scores.estimate_mean(scores.clustered(changes, now.rollouts, plan.split_by))
    was = sum(before.values()) / len(before)
    # A metric that is newer than the promotion can only be held to its own limits.
    guards = {
        metric: guard if metric in past.measures else guard.model_copy(update=_NOT_RELATIVE)
        for metric, guard in gate.guards.items()
        if guard
    }
    findings = [check.breach for check in check_guards({**guards}, past, now) if check.breach]
    if change.high < -gate.margin - _ROUNDING:
        went = f"its reward went from {was:.3f} to {was + change.mean:.3f}"
        interval = f"95% interval of the change {change.low:+.3f} to {change.high:+.3f}"
        findings.insert(0, f"{went} ({interval})")
    return RegressionCheck(was, change.mean, change.low, change.high, "; ".join(findings) or None)


@dataclass(frozen=True)
class SliceCheck:
    """Both sides' mean rewards on one slice, and whether its fall vetoes the candidate."""

    field: str
    value: str
    tasks: int
    baseline: float | None  # None with no tasks
    candidate: float | None
    has_fallen: bool

    @property
    def name(self) -> str:
        value = self.value if len(self.value) <= _LONGEST_NAME else self.value[:_LONGEST_NAME] + "…"
        return f"{self.field}: {value}"

    @property
    def fall(self) -> str:
        means = f"from {self.baseline:.3f} to {self.candidate:.3f}"
        return f"'{self.name}' fell {means} on {self.tasks} tasks"


def check_slices(
    slices: list[SliceTasks], paired: scores.PairedScores, no_veto: Collection[str] = ()
) -> list[SliceCheck]:
    """Tests each slice for a fall. `no_veto` names fields whose slices are only reported."""
    gains, means = paired.gains, {}
    for s in slices:
        sides = (paired.before, paired.after) if s.task_ids else ()
        means[s.field, s.value] = [fmean(side[name] for name in s.task_ids) for side in sides]
    excused = {s.field for s in slices if any(is_called(s.field, name) for name in no_veto)}
    level = FALSE_VETOES / max(1, sum(s.field not in excused for s in slices if s.task_ids))

    def has_fallen(s: SliceTasks) -> bool:
        if s.field in excused or chance_of_such_a_fall(gains[name] for name in s.task_ids) > level:
            return False
        # A rival that gives one answer to everything is perfect where that is right, by accident.
        before, after = means[s.field, s.value]
        others = [m[0] for (f, v), m in means.items() if m and f == s.field and v != s.value]
        is_guess = others and min(others) >= 0 and fmean(others) <= _GUESSING * before
        return not (is_guess and s.field != ARRIVAL and after >= _KEPT_OF_A_GUESS * before)

    checks = []
    for s in slices:
        before, after = means[s.field, s.value] or (None, None)
        checks.append(SliceCheck(s.field, s.value, len(s.task_ids), before, after, has_fallen(s)))
    return checks


def chance_of_such_a_fall(gains: Iterable[float]) -> float:
    """The p-value of a fall if each gain's sign were a coin's toss: Fisher's randomisation test.

    On wins and losses it is the sign test. Unlike that, it weighs a few large losses above many
    slight gains.
    """
    from scipy.special import gammaln  # late, since all that read a decision import this file

    changes = np.array([gain for gain in gains if abs(gain) > _TIE])
    if changes.sum() >= 0:
        return 1.0
    sizes = np.ceil(np.abs(changes) / np.abs(changes).max() * _STEPS - _TIE).astype(int)
    sizes //= np.gcd.reduce(sizes)
    won, chances = int(sizes[changes > 0].sum()), np.ones(1)
    for size, count in Counter(sizes.tolist()).items():
        heads = np.arange(count + 1)
        ways = gammaln(count + 1) - gammaln(heads + 1) - gammaln(count - heads + 1)
        spaced = np.zeros(size * count + 1)
        spaced[::size] = np.exp(ways - count * np.log(2))
        chances = np.convolve(chances, spaced[: won + 1])[: won + 1]
    return float(chances.sum())
