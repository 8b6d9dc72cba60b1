"""A JSON file of one object, which is either one task or a wrapper around them all."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude.data.layout.lines import TASK_FIELDS
from etude.data.rows import Row, plain_name, to_row
from etude.schema.errors import Ambiguous
from etude.schema.limits import MAX_NESTING
from etude.schema.records import Json

log = logging.getLogger(__name__)

_WRAPPER_KEYS = frozenset(
    {"data", "rows", "records", "items", "results", "entries", "values", "dataset"}
    | {"tasks", "questions", "prompts", "problems", "examples", "samples", "cases"}
)
_TURN_KEYS = frozenset({"role", "from", "speaker"})

_Keys = tuple[str, ...]


def unwrapped(path: Path, place: str, whole: Json) -> list[Row]:
    lists = dict(_lists(whole, ()))
    named = {keys: items for keys, items in lists.items() if _is_wrapper_key(keys[-1])}
    own = [key for key in whole if _is_task_field(key, whole[key])]
    if own and not any(_is_task(item) for items in named.values() for item in items[:1]):
        return [to_row(place, whole)]
    found = {keys: items for keys, items in lists.items() if items and isinstance(items[0], dict)}
    if len(found) > 1:
        # A list of authors or of columns may stand beside the tasks.
        found = (
            {keys: items for keys, items in found.items() if keys in named or _is_task(items[0])}
        ) or found
    if len(found) > 1 or (found and own):
        keys = ", ".join(f"'{'.'.join(keys)}'" for keys in found)
        beside = f" beside '{own[0]}'" if own else ""
        raise Ambiguous(
            f"{path}: one object wraps {keys}{beside}, so it is not clear what the tasks are. Keep "
            "only their list in the file, or put the object in [ ] if it is one task."
        )
    # Plain values under such a key, beside others, are as likely one task's own.
    tables = {k: v for k, v in named.items() if len(whole) == 1 or not v or isinstance(v[0], list)}
    if not (found := found or tables):
        if _is_by_column_or_id(whole):
            raise Ambiguous(
                f"{path}: one object holds its rows by column or by id. Write a list with an "
                "object for each task, as pandas does with orient='records', or put the object in "
                "[ ] if it is one task."
            )
        return [to_row(place, whole)]
    at, items = next(iter(found.items()))
    name = ".".join(at)
    rows = [to_row(f"{path}, item {n} of '{name}'", item) for n, item in enumerate(items, 1)]
    if others := [key for key in whole if key != at[0]]:
        beside = ", ".join(others[:9])
        log.warning("Warning: the tasks of %s are those in '%s'. Left out: %s.", path, name, beside)
    return rows


def _lists(value: Json, above: _Keys) -> Iterator[tuple[_Keys, list[Any]]]:
    """Each list that is no conversation, with the keys that lead to it."""
    for key, inner in value.items():
        if isinstance(inner, list) and not _is_conversation(inner):
            yield (*above, key), inner
        elif isinstance(inner, dict) and len(above) < MAX_NESTING:
            yield from _lists(inner, (*above, key))


def _is_wrapper_key(key: str) -> bool:
    return plain_name(key).rpartition("_")[2] in _WRAPPER_KEYS


def _is_conversation(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool(_TURN_KEYS & set(first)) and not _asks(first)


def _asks(item: Json) -> bool:
    return any(plain_name(key) in TASK_FIELDS - {"text", "utterance"} for key in item)


def _is_task(item: object) -> bool:
    return isinstance(item, dict) and any(plain_name(key) in TASK_FIELDS for key in item)


def _is_task_field(key: str, value: object) -> bool:
    # `task` beside a list is as a rule the name of the set.
    is_usual = plain_name(key) in TASK_FIELDS - {"task"}
    return (is_usual and not isinstance(value, list | dict)) or _is_conversation(value)


def _is_by_column_or_id(whole: Json) -> bool:
    """Whether it, or what it wraps, holds only lists of one length or objects with like keys."""
    values = list(whole.values())
    if values and all(isinstance(value, list) for value in values):
        return len({len(value) for value in values}) == 1 and len(values[0]) > 1
    if values and all(isinstance(value, dict) for value in values):
        shared = set.intersection(*map(set, values))
        if shared and (values[1:] or "0" in shared):
            return True
    wrapped = (whole[key] for key in whole if _is_wrapper_key(key))
    return any(isinstance(inner, dict) and _is_by_column_or_id(inner) for inner in wrapped)
