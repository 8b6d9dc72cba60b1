"""Whether a candidate is worse on some kind of task, whatever it gains on the whole."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from etude.data.slices import ARRIVAL, is_called
from etude.evaluation.scores import PairedScores
from etude.schema.design import SliceTasks

FALSE_VETOES = 0.1  # at most, if no slice is worse
_GUESSING = 0.25
_KEPT_OF_A_GUESS = 0.6
_STEPS = 20  # a gain's size is rounded to so many
_TIE = 1e-9
_LONGEST_NAME = 60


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
        return (
            f"'{self.name}' fell from {self.baseline:.3f} to {self.candidate:.3f} on {self.tasks} "
            "tasks"
        )


def check_slices(
    slices: list[SliceTasks], paired: PairedScores, no_veto: Collection[str] = ()
) -> list[SliceCheck]:
    """Tests each slice for a fall. `no_veto` names fields whose slices are only reported."""
    gains, scores = paired.gains, {}
    for s in slices:
        sides = (paired.before, paired.after) if s.task_ids else ()
        scores[s.field, s.value] = [fmean(side[name] for name in s.task_ids) for side in sides]
    excused = {s.field for s in slices if any(is_called(s.field, name) for name in no_veto)}
    level = FALSE_VETOES / max(1, sum(s.field not in excused for s in slices if s.task_ids))

    def has_fallen(s: SliceTasks) -> bool:
        if s.field in excused or chance_of_such_a_fall(gains[name] for name in s.task_ids) > level:
            return False
        # A rival that gives one answer to everything is perfect where that is right, by accident.
        before, after = scores[s.field, s.value]
        others = [m[0] for (f, v), m in scores.items() if m and f == s.field and v != s.value]
        is_guess = others and min(others) >= 0 and fmean(others) <= _GUESSING * before
        return not (is_guess and s.field != ARRIVAL and after >= _KEPT_OF_A_GUESS * before)

    checks = []
    for s in slices:
        before, after = scores[s.field, s.value] or (None, None)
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
