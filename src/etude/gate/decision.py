"""What the gate decided about a run, as report/decision.json holds it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from etude.gate.guards import GuardCheck
from etude.gate.vetoes import SliceCheck
from etude.history.card import Lineage
from etude.schema.files import read_json, write_json
from etude.schema.layout import CHAMPION, DECISION_FILE, ENDPOINT

# undecided: feedback proves it neither better nor worse. kept: it is the champion already.
Outcome = Literal["passed", "refused", "undecided", "kept"]


@dataclass(frozen=True)
class Comparison:
    """The candidate against one rival, on the test tasks."""

    rival: str
    gain: float
    lower_bound: float  # at this try's level
    margin: float
    guards: list[GuardCheck]
    tasks_to_settle: int | None  # fresh ones; None if it is settled, or if no number would do
    is_worse: bool  # even the top of the 95% interval is not above the margin
    slices: list[SliceCheck] = field(default_factory=list)
    allowances: list[str] = field(default_factory=list)  # for what the test tasks cannot show
    # On traffic, `gain` is the least that the feedback allows, and this the most.
    gain_at_most: float | None = None
    risk: float | None = None  # that the true gain is under `lower_bound`
    unseen: int = 0  # test tasks that were not run, since these settled it
    extras: int | None = None  # tasks that were run for their slices alone
    not_rerun: list[str] = field(default_factory=list)  # earlier champions that failed to run

    @property
    def breaches(self) -> list[str]:
        return [guard.breach for guard in self.guards if guard.breach]

    @property
    def fallen(self) -> list[SliceCheck]:
        return [check for check in self.slices if check.has_fallen]

    @property
    def passed(self) -> bool:
        return self.lower_bound > self.margin and not self.breaches and not self.fallen

    @property
    def outcome(self) -> Outcome:
        is_open = self.gain_at_most is not None and not (
            self.is_worse or self.breaches or self.fallen
        )
        return "passed" if self.passed else "undecided" if is_open else "refused"


class Decision(BaseModel, frozen=True):
    """Whether a run's candidate may be promoted, why, and on what figures."""

    key: str  # the same for the same evidence and rules
    outcome: Outcome
    reason: str
    candidate: str  # its name in the run
    version_id: str
    champion_id: str | None  # when this was decided
    lineage: Lineage
    validation: dict[str, float]  # the rewards of the run's versions and of the rivals, by name
    try_key: str | None = None  # these three are empty if it was not tried on the test tasks
    try_number: int | None = None
    trials: list[Comparison] = []  # one for each rival

    @property
    def tested_slices(self) -> list[SliceCheck]:
        """The slices, against the rival that decided it."""
        return hardest(self.trials).slices if self.trials else []

    def confidence(self, trial: Comparison) -> str:
        """That of a bound. Where a decision states no risk, try k had 0.05/(k(k+1))."""
        number = self.try_number or 1
        return as_confidence(trial.risk or 0.05 / (number * (number + 1)))

    @classmethod
    def read(cls, report: Path) -> Self:
        return cls.model_validate(read_json(report / DECISION_FILE))

    def write(self, report: Path) -> None:
        write_json(report / DECISION_FILE, self.model_dump())


def hardest(comparisons: list[Comparison]) -> Comparison:
    """The comparison that decides: one that failed, or else the one with the lowest bound."""
    return min(
        comparisons, key=lambda each: (each.passed, each.outcome != "refused", each.lower_bound)
    )


def as_confidence(risk: float) -> str:
    return f"{100 * (1 - risk):.10f}"[:6].rstrip("0").rstrip(".") + "%"


def title(name: str) -> str:
    """What a sentence calls a version or a rival."""
    return {CHAMPION: "the champion", ENDPOINT: "the baseline endpoint"}.get(name, name)
