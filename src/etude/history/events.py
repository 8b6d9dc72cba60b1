"""The events of a project's history, and what follows from them: the champion and the canary."""

from dataclasses import dataclass, field, replace
from typing import Literal

from etude.schema.records import Json

Kind = Literal[
    "tried", "passed", "refused", "undecided", "promoted", "rolled_back",
    "canary_started", "canary_grew", "canary_rolled_back", "canary_withdrawn",
]  # fmt: skip
# The decisions whose version is stored, and may be promoted.
PROMOTABLE = ("passed", "undecided")
_ENDS_A_CANARY = ("promoted", "rolled_back", "canary_rolled_back", "canary_withdrawn")


@dataclass(frozen=True)
class GateEvent:
    """A try, a decision, a promotion, a rollback, or a step of a canary."""

    kind: Kind
    at: float
    version: str  # a content id
    key: str = ""  # of the try or the decision
    detail: Json = field(default_factory=dict)


def promotions(events: list[GateEvent]) -> list[GateEvent]:
    """The promotions that were not rolled back. The last is the champion's."""
    standing = []
    for event in events:
        if event.kind == "promoted":
            standing.append(event)
        elif event.kind == "rolled_back":
            standing.pop()
    return standing


def champion_id(events: list[GateEvent]) -> str | None:
    return standing[-1].version if (standing := promotions(events)) else None


def shipped_id(events: list[GateEvent]) -> str | None:
    """The champion; or once the first has been rolled back, the v0 that it was trained from."""
    undone = [event.detail["to"] for event in events if event.kind == "rolled_back"]
    return champion_id(events) or (undone[-1] if undone else None)


def undone_to(standing: list[GateEvent]) -> str | None:
    """What is shipped once the last of these promotions is rolled back."""
    return standing[-2].version if standing[1:] else standing[0].detail["origin"]


def overruling(events: list[GateEvent]) -> list[GateEvent]:
    """The rollback that is due if one copy promoted a canary which another rolled back."""
    standing = promotions(events)
    return [
        replace(event, kind="rolled_back", detail=event.detail | {"to": undone_to(standing)})
        for event in events
        if event.kind == "canary_rolled_back" and standing and event.key == standing[-1].key
    ]


def was_rolled_back(events: list[GateEvent], version: str) -> bool:
    undone = ("rolled_back", "canary_rolled_back")
    return any(event.kind in undone and event.version == version for event in events)


def id_to_ship(events: list[GateEvent]) -> str | None:
    """The champion; or else a version that passed, and that nobody has rolled back."""
    waiting = promotable(events)
    is_fit = waiting and waiting.kind == "passed" and not was_rolled_back(events, waiting.version)
    return champion_id(events) or (waiting.version if waiting and is_fit else None)


def promotable(events: list[GateEvent]) -> GateEvent | None:
    """The newest decision against the present champion that passed, or was left to a person."""
    champion = champion_id(events)
    withdrawn: set[str] = set()
    for event in reversed(events):
        if event.kind in ("refused", "canary_rolled_back"):
            withdrawn.add(event.version)
        is_current = event.kind in PROMOTABLE and event.detail["champion_id"] == champion
        if is_current and event.version not in withdrawn:
            return event
    return None


def live_canary(events: list[GateEvent]) -> GateEvent | None:
    """The start of the canary that is served now. Any change of champion ends one."""
    last = next((e for e in events[::-1] if e.kind in ("canary_started", *_ENDS_A_CANARY)), None)
    return last if last and last.kind == "canary_started" else None
