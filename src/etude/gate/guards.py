"""What must not get worse while the reward gets better."""

from collections.abc import Iterator
from dataclasses import dataclass

from etude.config.settings import GuardSettings
from etude.evaluation.scores import Evaluation
from etude.schema.errors import suggest

# Rates that differ by exactly the limit must not fail by rounding.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class GuardCheck:
    metric: str
    baseline: float | None
    candidate: float | None
    breach: str | None  # in words


def check_guards(
    guards: dict[str, GuardSettings | None], baseline: Evaluation, candidate: Evaluation
) -> list[GuardCheck]:
    """A metric that was not reported breaches its guard, since nothing shows that it holds."""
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
