"""The report's account of the newest canary: its steps, and its evidence over time."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime

from etude.history.canary import CanaryRecord
from etude.history.events import GateEvent, live_canary
from etude.history.folder import History
from etude.report.charts import Axis
from etude.schema.records import Json

_LEAST_SHOWN = 0.1  # less evidence than this is simply none


@dataclass(frozen=True)
class CanaryAccount:
    """One canary, live or ended."""

    steps: list[GateEvent]  # from its start on
    is_live: bool
    evidence: Json  # empty until a server has looked
    trail: list[Json]

    @property
    def share(self) -> float:
        return float(max(step.detail.get("share", 0) for step in self.steps))

    @property
    def axis(self) -> Axis:
        """In powers of ten. Evidence far past a limit is drawn just above the higher one."""
        limit = max(self.evidence["promotes_at"], self.evidence["rolls_back_at"])
        return Axis(math.log10(_LEAST_SHOWN), math.log10(limit) + 0.5)

    def height(self, evidence: float) -> float:
        return max(0.0, self.axis.down(math.log10(max(evidence, _LEAST_SHOWN))))

    def line(self, way: str) -> list[tuple[float, float]]:
        """The points, in percent, of the evidence that it is `better`, or `worse`."""
        began, span = self.steps[0].at, max(self.trail[-1]["at"] - self.steps[0].at, 1e-9)
        points = ((100 * (p["at"] - began) / span, self.height(p[way])) for p in self.trail)
        return [(0, self.height(1)), *points]

    @staticmethod
    def when(at: float) -> str:
        return f"{datetime.fromtimestamp(at, UTC):%d %b %H:%M} UTC"


def newest_canary(history: History) -> CanaryAccount | None:
    events = history.events()
    if not (starts := [at for at, event in enumerate(events) if event.kind == "canary_started"]):
        return None
    start, *later = events[starts[-1] :]
    own = [e for e in later if e.key == start.key and e.kind.startswith(("canary", "promoted"))]
    status = CanaryRecord(history, start.key).status
    evidence = status.get("evidence") or (own[-1].detail.get("evidence", {}) if own else {})
    is_live = live_canary(events) == start
    return CanaryAccount([start, *own], is_live, evidence, status.get("trail", []))
