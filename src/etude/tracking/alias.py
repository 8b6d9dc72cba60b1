"""Keeps the registry's alias and the history's champion the same.

Beside the alias, the registry holds the position of the history that set it. An alias that differs
from the champion at the same position was moved by hand. At an earlier position it is only out of
date, and a position that this history never had comes from a copy that knows more.
"""

import logging
from collections.abc import Callable
from itertools import accumulate

from etude.gate.promotion import adopt
from etude.history.events import Event, champion_id
from etude.history.folder import History
from etude.schema.identity import digest
from etude.tracking.registry import POSITION_TAG, Alias, Registry

log = logging.getLogger(__name__)


def follow(history: History, alias: Alias) -> bool:
    """Adopts a move by hand. False if there is one that cannot be adopted."""
    with history.locked():
        events = history.events()
        if alias.position != _positions(events)[-1] or _is_on_champion(alias, events):
            return True
        if not (alias.version_id and adopt(history, alias.version_id)):
            return False
        # For the backup, the webhook and `on_promote`.
        history.outdate_track()
    log.info("%s is the champion: its alias was set by hand in MLflow.", alias.version_id)
    return True


def settle(history: History, registry: Registry, number_of: Callable[[str], str | None]) -> None:
    """Leaves the alias on the champion, whose registered number `number_of` finds."""
    if not follow(history, alias := registry.alias()):
        log.warning(
            "Warning: the alias `champion` of '%s' was %s, and is put back. It can only go to a "
            "version that passed the gate and is still in %s. To undo a promotion, run "
            "`etude rollback`.",
            registry.model_name,
            f"moved to version {alias.number}" if alias.number else "removed",
            history.versions,
        )
    events = history.events()
    positions, champion = _positions(events), champion_id(events)
    if alias.number and not (alias.position or alias.version_id or champion):
        return  # the model is older than this project, which has nothing to put in its place
    if alias.position not in (None, *positions):
        log.warning(
            "Warning: the alias `champion` of '%s' stays where it is, since it follows decisions "
            "that this copy lacks. Run `dvc pull`. If they are another project's, set "
            "tracking.model_name; to overrule them, delete the model's tag %s.",
            registry.model_name,
            POSITION_TAG,
        )
    elif alias.position != positions[-1] or not _is_on_champion(alias, events):
        number = number_of(champion) if champion else None
        if champion and not number:
            log.warning("Warning: the champion has no record in %s to register.", history.records)
        else:
            registry.set_alias(number, positions[-1])


def _is_on_champion(alias: Alias, events: list[Event]) -> bool:
    champion = champion_id(events)
    return alias.version_id == champion if champion else alias.number is None


def _positions(events: list[Event]) -> list[str]:
    """One for each promotion and rollback so far.

    An adopted move, which has no decision's key, adds none: so every copy adopts it for itself.
    """
    changes = [
        (event.kind, event.version)
        for event in events
        if event.kind == "rolled_back" or (event.kind == "promoted" and event.key)
    ]
    return list(accumulate(changes, digest, initial="start"))
