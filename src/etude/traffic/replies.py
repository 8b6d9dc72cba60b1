"""When two replies are the same, and which replies a request could have had."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

from etude.chat.schemas import choices
from etude.schema.identity import digest
from etude.schema.records import Call, Json
from etude.schema.text import json_text


def gist(reply: Json) -> str:
    """An id that replies share if they differ only in spacing, reasoning or their calls' ids."""
    calls = [call["function"] for call in reply.get("tool_calls") or []]
    uses = [(call["name"], _value(call["arguments"])) for call in calls]
    return digest(_value(reply.get("content") or ""), uses)


def choices_of(call: Call) -> tuple[Json, ...]:
    """Every reply that the call's schema allows, if those are a few labels; or else none."""
    schema = (call.response_format or {}).get("json_schema", {}).get("schema")
    return _replies(json.dumps(schema)) if schema and not call.tools else ()


def as_sampled(reply: Json, call: Call) -> Json | None:
    """A reply from elsewhere as the call's grammar would spell it; None if it could not.

    For a choice, its label alone will do, as people write it in a correction.
    """
    if not call.response_format:
        return reply
    if reply.get("tool_calls"):
        return reply if call.tools else None
    given = _value(reply.get("content") or "")
    if allowed := choices_of(call):
        return next((choice for choice in allowed if given in _spellings(choice)), None)
    return None if isinstance(given, str) else reply | {"content": json_text(given)}


def label(choice: Json) -> str:
    """A choice without its JSON: `billing` for `{"team": "billing"}`."""
    value = _value(choice["content"])
    return " ".join(map(str, value.values())) if isinstance(value, dict) else str(value)


def _spellings(choice: Json) -> list[Any]:
    value = _value(choice["content"])
    is_wrapped = isinstance(value, dict) and len(value) == 1
    # The label "3" is read as a number, and "true" as a truth value.
    return [value, _value(label(choice)), *(value.values() if is_wrapped else ())]


@lru_cache(256)
def _replies(schema: str) -> tuple[Json, ...]:
    values = choices(json.loads(schema))
    return tuple({"role": "assistant", "content": json_text(value)} for value in values)


def _value(text: object) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(str(text))
    return str(text).strip()
