"""What the player asks of an environment."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from etude.schema.records import Json, Split


@dataclass(frozen=True)
class Step:
    """What an environment answers to a reset or an action."""

    observation: str
    reward: float = 0.0  # of this step alone
    done: bool = False
    won: bool = False
    goal: str = ""  # read from the reset's
    metrics: dict[str, float] = field(default_factory=dict)  # read from the last


class Environment(Protocol):
    """One instance plays many episodes, one at a time, in a process of its own.

    It may also have `expert()`, which gives the next action of a winning path, and a static
    `check(**settings)`, which `plan` calls to name what is missing.
    """

    def tasks(self, split: Split) -> Iterable[Json]: ...

    def reset(self, task: Json) -> Step: ...

    def step(self, action: str) -> Step: ...

    def valid_actions(self) -> list[str]: ...

    def close(self) -> None: ...
