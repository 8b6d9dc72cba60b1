"""An object's fields, taken one by one under any of their names, so that what is left is known."""

import ast
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from etude.schema.limits import nests_too_deeply
from etude.schema.records import Json

# A name that ends in one of these says something about a conversation, and is no part of it.
_BOOKKEEPING = re.compile(
    r"^(meta|metadata|num)(_|$)|(^|_)("
    r"id|uid|uuid|idx|index|hash|fingerprint|signature|version|split|subset|dataset|source|origin|"
    r"url|path|file|filename|license|title|score|rating|reward|rank|quality|difficulty|category|"
    r"categories|topic|subject|domain|tag|kind|type|lang|language|country|model|author|annotator|"
    r"reviewer|note|comment|feedback|critique|rubric|ground_truth|metadata|meta|date|time|"
    r"timestamp|at|created|updated|count|tokens|length|usage|logprob|finish_reason|stop_reason|"
    r"cache_control|turn|latency|ms|provider)s?$|^(reference|reference_answer|extra_info|extra_content)$"
)
# What APIs add to a part or a call. Any other name there may be the reply's own data.
_ENVELOPE = re.compile(r"id|type|index|cache_control|logprobs|extra_content|\w*signature")
# How JSON, Python and pandas write a missing value into a cell.
_MISSING = ("null", "None", "nan", "NaN")


class FieldReader:
    """An object's fields. Blank ones count as absent, since tables give every row every column."""

    def __init__(self, values: Json) -> None:
        self.given = values
        self.left = {name: value for name, value in values.items() if not is_blank(value)}
        self.taken: list[str] = []

    def find(self, *names: str) -> str | None:
        """The object's own spelling of the first of `names` that it has."""
        for name in names:
            if name in self.left:
                return name
            if found := next((own for own in self.left if snake_case(own) == name), None):
                return found
        return None

    def take(self, *names: str) -> Any:
        """The first one's value. Another of them that says something else is left."""
        if (first := self.find(*names)) is None:
            return None
        value = self.left[first]
        for own in [own for own in self.left if snake_case(own) in names]:
            if self.left[own] == value:
                self.taken.append(own)
                del self.left[own]
        return value

    def finish(self, *, allow_bookkeeping: bool = False) -> None:
        unread = [name for name in self.left if not _ENVELOPE.fullmatch(snake_case(name))]
        if unread := [n for n in unread if not (allow_bookkeeping and is_bookkeeping(n))]:
            raise ValueError(f"{listed(unread)} would be lost. Remove it, or move it into the text")


@lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def is_bookkeeping(name: str) -> bool:
    name = snake_case(name)
    return bool(_BOOKKEEPING.search(name)) and not re.match(r"(image|audio|video)s?_|files$", name)


def is_blank(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def is_missing(value: object) -> bool:
    return is_blank(value) or (isinstance(value, str) and value.strip() in _MISSING)


def parsed(value: Any) -> Any:
    """What a table's cell holds as text: JSON, or Python's form of it, which pandas writes."""
    if is_missing(value):
        return None
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            found = parse(value.strip())
            if not nests_too_deeply(found):
                return json.loads(json.dumps(found, ensure_ascii=False).encode())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def as_list(given: Any, name: str) -> list[Any]:
    """A lone object is a list of one."""
    found = parsed(given) or []
    if not isinstance(found, list | dict):
        raise ValueError(f"`{name}` must be a list, or one as JSON text")
    return found if isinstance(found, list) else [found]


def as_fields(given: Any, example: str) -> FieldReader:
    if not isinstance(found := parsed(given) if isinstance(given, str) else given, dict):
        raise ValueError(f"must be an object like {example}")
    return FieldReader(found)


def texts_in(value: object, skipped: tuple[str, ...] = ()) -> Iterator[str]:
    """Every text in a JSON value, but for those under the `skipped` keys."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in skipped]
    if isinstance(value, list):
        for item in value:
            yield from texts_in(item, skipped)
    elif isinstance(value, str):
        yield value


def listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
