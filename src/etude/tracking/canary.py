"""The history's canaries in MLflow's registry: an alias while one is live, and a tag for each step.

The model's tag `etude.canary_at` is the time of the newest step that the registry shows. A copy of
the project that lacks that step changes nothing, so it cannot bring back a canary that has ended.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from etude.history.events import GateEvent, live_canary
from etude.tracking.registry import RegisteredModel

CANARY = "canary"
TIME_TAG = "etude.canary_at"

_STATE_TAG = "canary.state"
_DECISIONS = {
    "canary_grew": "grew",
    "canary_rolled_back": "rolled_back",
    "canary_withdrawn": "withdrawn",
    "promoted": "promoted",
}


@dataclass(frozen=True)
class CanaryStep:
    """One decision on a canary."""

    version_id: str
    decision: str
    at: float
    reason: str
    share: float | None = None
    evidence: object = None

    @property
    def tags(self) -> dict[str, str]:
        """Its own tag, whose name sorts by time, and the state that it leaves the canary in."""
        time = datetime.fromtimestamp(self.at, UTC)
        values = {"time": time.isoformat(), "decision": self.decision, "reason": self.reason}
        text = json.dumps(values | {"share": self.share, "evidence": self.evidence})
        state = "live" if self.decision in ("started", "grew") else self.decision
        return {f"canary.{time:%Y%m%dT%H%M%S.%fZ}.{self.decision}": text, _STATE_TAG: state}


def settle_canary(
    events: list[GateEvent], model: RegisteredModel, number_of: Callable[[str], str | None]
) -> None:
    """Writes the steps that the registry lacks, and leaves the alias on the live canary alone."""
    if not (steps := list(_steps(events))):
        return
    newest, shown = max(step.at for step in steps), float(model.tag(TIME_TAG) or 0)
    if newest < shown:
        return
    live = live_canary(events)
    number = number_of(live.version) if live else None
    if not model.exists():
        return
    for version_id in dict.fromkeys(step.version_id for step in steps if step.at >= shown):
        own = (step for step in steps if step.version_id == version_id)
        model.tag_version(version_id, dict(tag for step in own for tag in step.tags.items()))
    model.move_alias(CANARY, number)
    if newest != shown:
        model.set_tag(TIME_TAG, repr(newest))


def _steps(events: list[GateEvent]) -> Iterator[CanaryStep]:
    live = None
    for event in events:
        decision = _DECISIONS.get(event.kind)
        if live and event.version == live.version and decision:
            yield _step(event, decision)
        elif live and live_canary([live, event]) is not live:
            reason = "Another canary began." if live_canary([event]) else "The champion changed."
            yield CanaryStep(live.version, "withdrawn", event.at, reason)
        if event.kind == "canary_started":
            yield _step(event, "started")
        live = live_canary([live, event] if live else [event])


def _step(event: GateEvent, decision: str) -> CanaryStep:
    # A promotion by hand has no share and no evidence.
    seen = event.detail.get("share"), event.detail.get("evidence")
    return CanaryStep(event.version, decision, event.at, event.detail["reason"], *seen)
