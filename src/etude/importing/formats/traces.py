"""What the formats of tracers share: a function's traced input and output, as a model's."""

from typing import Any

from etude.data.examples.fields import parsed
from etude.data.examples.reading import PROMPT
from etude.importing.entries import Reason, Skip
from etude.schema.records import Json
from etude.schema.text import json_text

_BODY_KEYS = {"choices", "role", "stop_reason", "usage"}


def traced_request(given: Any, parameters: Json) -> Json:
    """A request, from one, from its messages, or from a lone question."""
    match found := parsed(given):
        case {"messages": _} | {"input": _}:
            return {**parameters, **found}
        case [{"role": _} | {"type": _}, *_]:
            is_items = any(item.get("type") in ("function_call", "reasoning") for item in found)
            return parameters | {"input" if is_items else "messages": found}
        case dict() if len(found) == 1 and found.keys() <= {*PROMPT}:
            return traced_request(next(iter(found.values())), parameters)
        case None:
            raise Skip(Reason.NO_CONTENT)
        case str():
            return parameters | {"messages": [{"role": "user", "content": found}]}
    raise Skip(Reason.UNSUPPORTED, "its input is neither messages nor a text")


def traced_response(given: Any) -> Any:
    """A response. Tracers parse a reply that is JSON, which was text to the model."""
    match given:
        case {"generations": [[{"message": dict() as message}, *_], *_]}:  # LangChain's
            return {"role": "assistant"} | {k: message.get(k) for k in ("content", "tool_calls")}
        case dict() if given.keys().isdisjoint(_BODY_KEYS):
            return json_text(given)
    return given
