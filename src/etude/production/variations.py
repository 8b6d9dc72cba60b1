"""What a night trains after a refusal. The rule reads no file and runs nothing.

The gate's risk holds for candidates that know nothing of the test tasks. So the rule sees none of
their scores, and all that they can do is to end a seed's nights early.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import Self

from pydantic import BaseModel

from etude.gate.decision import Decision
from etude.history.events import PROMOTABLE, GateEvent, champion_id, promotable
from etude.schema.layout import START
from etude.schema.records import Json

NIGHTS_ON_A_SEED = 3

_UNDONE = {
    "rolled_back": "was rolled back",
    "canary_rolled_back": "was rolled back as a canary",
    "canary_withdrawn": "was withdrawn as a canary",
}


class Variation(BaseModel, frozen=True):
    """How a night's run differs from the user's settings. The default is those settings."""

    seed_offset: int = 0
    after: str | None = None  # the user's version from which more are trained
    nights: int = 1  # of training on this seed
    why: str = ""

    def added(self, lines: Mapping[str, Json]) -> dict[str, Json]:
        """The lines that it puts after the user's `lines`, as copies of the one that they follow.

        A night adds as many as its line has alike, so it trains no more than the user's run does.
        """
        if self.after is None:
            return {}
        name, alike, added = self.after, 0, {}
        while name != START:
            alike += lines[name] | {"from": ""} == lines[self.after] | {"from": ""}
            name = lines[name]["from"]
        unused = (f"v{n}" for n in itertools.count(len(lines) + 1) if f"v{n}" not in lines)
        parent = self.after
        for name in itertools.islice(unused, alike * (self.nights - 1)):
            added[name], parent = lines[self.after] | {"from": parent}, name
        return added


class Finding(BaseModel, frozen=True):
    """All that the rule may know of a run that has ended."""

    candidate: str = ""
    version_id: str = ""
    has_passed: bool = False
    was_tried: bool = False  # it won on validation
    end: str | None = None  # the version that could be trained on
    objection: str | None = None  # why this seed is worth no more nights

    @classmethod
    def of(cls, decision: Decision, ends: Collection[str], lows: Mapping[str, float]) -> Self:
        """`ends` can be trained on. `lows` has the low end of each version's validation reward."""
        rewards, name = decision.validation, decision.candidate
        best = max(lows, key=rewards.__getitem__)
        end = max(ends, key=rewards.__getitem__, default=None)
        objection = None
        if any(trial.breaches for trial in decision.trials):
            objection = f"{name} failed a guard"
        elif any(trial.fallen for trial in decision.trials):
            objection = f"{name} fell on a slice"
        elif any(trial.is_worse for trial in decision.trials):
            objection = f"the test showed {name} to be no better"
        elif end and rewards[end] < min(lows[best], rewards[best]):
            objection = (
                f"validation fell from {rewards[best]:.3f} at {best} to {rewards[end]:.3f} at {end}"
            )
        return cls(
            candidate=name,
            # If no version differs from the champion, the gate names v0, which is the champion.
            version_id="" if name == START else decision.version_id,
            has_passed=decision.outcome == "passed",
            was_tried=bool(decision.trials),
            end=end,
            objection=objection,
        )


def awaits_promotion(found: Finding, events: list[GateEvent]) -> bool:
    """Whether the candidate passed, and has been neither promoted nor turned down since."""
    waiting = promotable(events)
    is_waiting = waiting is not None and waiting.version == found.version_id
    return found.has_passed and is_waiting and not _undoing(found, events)


def next_variation(last: Variation, found: Finding, events: list[GateEvent]) -> Variation:
    """More steps on the same seed while nothing speaks against it, and otherwise a new seed."""
    name = found.candidate
    if objection := _undoing(found, events) or found.objection:
        why = objection
    elif found.version_id == champion_id(events):
        why = f"{name} is the champion, and `start` is not"
    elif found.end is None:
        why = f"{name} was refused, and no version can be trained further"
    elif last.nights >= NIGHTS_ON_A_SEED:
        why = f"{last.nights} nights on the last one proved no gain"
    else:
        unproven = f"{name} won on validation, but its gain is not proven"
        why = unproven if found.was_tried else "validation shows no gain yet"
        after, nights = last.after or found.end, last.nights + 1
        return Variation(seed_offset=last.seed_offset, after=after, nights=nights, why=why)
    # Clones share the events, so they do not repeat a seed that another copy has had refused.
    decisions = sum(event.kind in (*PROMOTABLE, "refused") for event in events)
    return Variation(seed_offset=max(last.seed_offset + 1, decisions), why=why)


def _undoing(found: Finding, events: list[GateEvent]) -> str | None:
    kinds = (e.kind for e in events[::-1] if e.version == found.version_id and e.kind in _UNDONE)
    return next((f"{found.candidate} {_UNDONE[kind]}" for kind in kinds), None)
