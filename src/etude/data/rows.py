"""Rows as a source gave them, before any field mapping."""

import datetime
import decimal
import math
import re
from dataclasses import dataclass

from etude.schema.errors import InputError
from etude.schema.records import Json

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Row:
    place: str  # where a user finds it, such as "tasks.csv, line 7"
    values: Json


def to_row(place: str, record: object) -> Row:
    if not isinstance(record, dict):
        found = repr(record)[:60]
        raise InputError(f'{place}: a task must be an object like {{"question": ...}}: {found}')
    return Row(place, {str(key): _plain(value, place, key) for key, value in record.items()})


def _plain(value: object, place: str, field: str) -> object:
    """`value` as JSON can hold it."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str) and _SURROGATE.search(value):
        raise InputError(
            f"{place}: field '{field}' holds half of a character. Mend its \\u escape."
        )
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item, place, field) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, place, field) for item in value]
    if hasattr(value, "tolist"):  # numpy's arrays and numbers
        return _plain(value.tolist(), place, field)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return str(value)
    raise InputError(
        f"{place}: field '{field}' holds {type(value).__name__}, which JSON cannot. "
        "Convert it to text, or remove the field."
    )
