"""The records of a canary: who met which version, and what came of it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from etude.schema.identity import digest
from etude.schema.records import Json


@dataclass(frozen=True)
class Assignment:
    """A user's side in one canary's test. It follows from a hash, so all servers agree on it."""

    canary: str  # the key of its start
    unit: str  # the hash of the user, the session or the conversation, with that key
    share: float  # the canary's, when the session began

    @classmethod
    def draw(cls, canary: str, voter: str, share: float) -> Self:
        return cls(canary, digest(canary, voter), share)

    @property
    def is_canary(self) -> bool:
        return int(self.unit, 16) / 2**64 < self.share


class Rating(NamedTuple):
    """A person's score of a reply or a session that was served during a canary."""

    assignment: Assignment
    about: str  # the reply or the session
    served_at: float
    given_at: float
    score: float
    metadata: Json


class Sign(NamedTuple):
    """What a server sees of a user's reply without any feedback."""

    assignment: Assignment
    kind: Literal["reply", "error", "broken", "abandoned"]
    tokens: int = 0
