"""Refuses bad values where they are given, so that both kinds of store say the same."""

import json
import math
from collections.abc import Iterable
from typing import Any

from etude.schema.errors import InvalidValue, TooLarge, UnknownName, suggest
from etude.schema.limits import MAX_TASK_CHARACTERS, TASK_TOO_LARGE, TOO_DEEP, nests_too_deeply
from etude.schema.records import Status


def check_task(task: object) -> None:
    if not isinstance(task, dict):
        raise InvalidValue(f"a task must be a dict, not {task!r:.60}.")
    if nests_too_deeply(task):
        raise TooLarge(f"in a task, {TOO_DEEP}.")
    try:
        (text := json.dumps(task, ensure_ascii=False, allow_nan=False)).encode()
        _check_keys(task)
    except (TypeError, ValueError) as error:
        raise InvalidValue(f"a task must hold only what JSON can: {error}.") from None
    if len(text) > MAX_TASK_CHARACTERS:
        raise TooLarge(f"{TASK_TOO_LARGE}.")


def _check_keys(value: object) -> None:
    """Refuses a key that is not text, which `json.dumps` would silently turn into text."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r:.60} is not text")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _check_keys(item)


def check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise InvalidValue(f"{name} must be a whole number of at least 1, not {value!r:.60}.")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if value not in (known := list(choices)):
        raise UnknownName(f"there is no {name} {value!r:.60}. {suggest(str(value), known)}")


def check_list(name: str, value: object) -> None:
    """Refuses all but a list or the like. Text and dicts iterate too, but not as was meant."""
    if isinstance(value, str | dict) or not isinstance(value, Iterable):
        raise InvalidValue(f"{name} must be a list, as in [{value!r:.60}].")


def to_status(value: object) -> Status:
    if isinstance(value, Status):
        return value
    check_choice("status", value, map(str, Status))
    return Status(str(value))


def to_finite(name: str, value: Any) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidValue(f"{name} must be a finite number, not {value!r:.60}.")
