"""The things that a key of verl's can become here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from etude.config.layers import shown
from etude.config.settings import Settings


class Refusal(Exception):
    """Its message is the fix."""


@dataclass(frozen=True)
class Context:
    written: Mapping[str, Any]  # the keys of verl's that are in force
    settings: Settings  # with the `Same` keys applied


@dataclass(frozen=True)
class NoEffect:
    reason: str
    is_met: bool = False  # it asks for what Etude does anyway


@dataclass(frozen=True)
class Same:
    """It means what this setting of Etude's does."""

    setting: str


@dataclass(frozen=True)
class Derived:
    """Its meaning depends on its value, or on other keys."""

    function: Callable[[Any, Context], "Outcome"]


@dataclass(frozen=True)
class Only:
    """These values change nothing, and Etude can do no other."""

    values: tuple[object, ...]
    reason: str

    def check(self, value: object) -> NoEffect:
        if value not in self.values:
            choices = " or ".join(map(shown, self.values))
            raise Refusal(f"It can only be {choices}, as {self.reason}.")
        return NoEffect(self.reason, is_met=True)


@dataclass(frozen=True)
class Engine:
    """It goes to one of verl's own classes, at this path."""

    path: str
    kind: type

    def check(self, value: object) -> None:
        # A whole number will do for a float, but true is no number.
        if type(value) is not self.kind and (type(value), self.kind) != (int, float):
            kinds = {bool: "true or false", int: "a whole number", float: "a number"}
            raise Refusal(f"It must be {kinds.get(self.kind, 'a list')}.")


Rule = NoEffect | Same | Derived | Only | Engine
Outcome = dict[str, Any] | Engine | NoEffect  # the first holds settings by their dotted names
