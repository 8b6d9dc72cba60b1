"""Engines that stay from one stage of a run to the next: at most one sampler and one trainer.

An idle engine is offloaded, so the two need never know whether they share a device.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, Literal, Protocol, TypeVar, cast

from etude.engines.runtime import free_devices
from etude.resident.client import is_wanted
from etude.schema.errors import EtudeError

log = logging.getLogger(__name__)

Role = Literal["sampler", "trainer"]
AnyEngine = TypeVar("AnyEngine")


class Offloadable(Protocol):
    """The engine of a back end that `can_stay`."""

    def offload(self) -> None:
        """Leaves its devices to other engines. After an error it is closed instead."""

    def onload(self) -> None:
        """Takes its devices again."""


class Resident(ExitStack, Generic[AnyEngine]):
    """An open engine, with the settings that it was opened with."""

    def __init__(
        self, key: object, opening: AbstractContextManager[AnyEngine], can_stay: bool
    ) -> None:
        super().__init__()
        self.key, self.engine = key, self.enter_context(opening)
        self.holds: object = None  # what its last user has left in it
        self.can_stay, self._is_offloaded = can_stay, False

    def offload(self) -> bool:
        """Whether it has left its devices and may stay."""
        if self.can_stay and not self._is_offloaded:
            try:
                cast(Offloadable, self.engine).offload()
                self._is_offloaded = True
            except EtudeError as error:
                self.can_stay = False
                log.warning("Warning: an idle engine is closed, as it cannot offload. %s", error)
        return self._is_offloaded

    def onload(self) -> None:
        if self._is_offloaded:
            cast(Offloadable, self.engine).onload()
        self._is_offloaded = False


_idle: ContextVar[dict[Role, Resident[Any]] | None] = ContextVar("idle", default=None)


@contextmanager
def keeping_engines() -> Iterator[None]:
    """Lets engines stay between their uses, until the block ends."""
    token = _idle.set({})
    try:
        yield
    finally:
        try:
            close_idle()
        finally:
            _idle.reset(token)


def keeps_engines() -> bool:
    return _idle.get() is not None and is_wanted()


def take(role: Role, key: object) -> Resident[Any] | None:
    """The idle engine, ready for work, if it has these settings. Otherwise it is closed."""
    if (found := (_idle.get() or {}).pop(role, None)) is None:
        return None
    try:
        if found.key == key:
            found.onload()
            return found
    except EtudeError as error:
        log.warning("Warning: the %s is started anew. %s", role, error)
    except BaseException:
        discard(found)
        raise
    discard(found)
    return None


def keep(role: Role, resident: Resident[Any]) -> None:
    """Keeps an engine for its next use if it can stay, and closes it otherwise."""
    with ExitStack() as closing:
        closing.push(resident)
        if (idle := _idle.get()) is not None and role not in idle and resident.offload():
            idle[role] = resident
            closing.pop_all()


def close_idle() -> None:
    idle = _idle.get() or {}
    while idle:
        discard(idle.popitem()[1])


def discard(resident: Resident[Any]) -> None:
    """Closes an idle engine, and frees its memory."""
    try:
        resident.close()
    except EtudeError as error:
        # No work was lost with it.
        log.warning("Warning: %s", error)
    del resident.engine
    free_devices()
