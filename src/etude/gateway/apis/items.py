"""The items of the Responses API, and the chat messages that they stand for."""

import copy
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Annotated, Any

from pydantic import Discriminator, Tag, TypeAdapter

from etude.chat.openai_format import Many, OpenAIMessage, OpenAIObject
from etude.gateway.state import OwnResponses
from etude.schema.limits import MAX_BODY_BYTES
from etude.schema.queries import merged, tool_call
from etude.schema.records import Json
from etude.utils.http import ApiError

_UNKNOWN_ITEM = (
    "an item is a message, function_call, function_call_output, reasoning or item_reference"
)
# These describe an item, and are no part of the message that it stands for.
_ITEM_KEYS = ("id", "type", "status", "phase")
_THOUGHT_KEYS = {"role", "content", "reasoning_content"}


class _FunctionCall(OpenAIObject):
    call_id: str
    name: str
    arguments: str


class _FunctionOutput(OpenAIObject):
    call_id: str
    output: str | Many[Json]


class _Thought(OpenAIObject):
    text: str


class _Reasoning(OpenAIObject):
    id: str = ""
    content: Many[_Thought] = []
    summary: Many[_Thought] = []


class _Reference(OpenAIObject):
    id: str


def _kind(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    is_only_id = [name for name, value in item.items() if value is not None] == ["id"]
    return str(item.get("type") or ("item_reference" if is_only_id else "message"))


Item = Annotated[
    Annotated[OpenAIMessage, Tag("message")]
    | Annotated[_FunctionCall, Tag("function_call")]
    | Annotated[_FunctionOutput, Tag("function_call_output")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_Reference, Tag("item_reference")],
    Discriminator(_kind, custom_error_type="unknown_item", custom_error_message=_UNKNOWN_ITEM),
]
read_item = TypeAdapter[Item](Item).validate_python


def item_id(prefix: str, response_id: str, place: int) -> str:
    """The id of an item of a response, by which it can be found again."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{place}"


def looked_up(items: Iterable[Item], stored: OwnResponses) -> Iterator[Item]:
    """The items, with the stored one in place of each reference."""

    @cache
    def output_of(response: str) -> dict[str, Json]:
        found = stored.response(f"resp_{response}")
        return {item["id"]: item for item in found["output"]} if found else {}

    size = 0
    for at, item in enumerate(items):
        # Some clients send reasoning back without its text.
        is_hollow = isinstance(item, _Reasoning) and not (item.content or item.summary)
        if isinstance(item, _Reference) or (isinstance(item, _Reasoning) and is_hollow):
            response = item.id.partition("_")[2].partition("_")[0]
            if found := output_of(response).get(item.id):
                item, size = read_item(found), size + len(str(found))
            elif not is_hollow:
                raise not_stored("not_found", "item", item.id, f"input.{at}")
        if size > MAX_BODY_BYTES:
            message = f"The limit is {MAX_BODY_BYTES // 2**20} MiB, with the items referred to."
            raise ApiError(413, "request_too_large", message)
        yield item


def not_stored(code: str, kind: str, name: str, param: str) -> ApiError:
    message = (
        f"This key has no stored {kind} {name!r:.100}. A response is stored for a while, unless "
        "its request has `store: false`. Send the whole conversation as `input`."
    )
    return ApiError(400, code, message, param)


def continued(messages: list[Json], items: Iterable[Item]) -> list[Json]:
    """The messages, and then the items. They must hold no reference."""
    messages = [*messages[:-1], *copy.deepcopy(messages[-1:])]
    for item in items:
        _add(messages, item)
    return messages


def _add(messages: list[Json], item: Item) -> None:
    """Adds an item. One reply's reasoning, text and calls become one message again."""
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    if isinstance(item, _FunctionOutput):
        result = {"role": "tool", "content": item.output, "tool_call_id": item.call_id}
        messages.append(_less_item_keys(item.extras) | result)
    elif isinstance(item, _Reasoning):
        if text := "\n".join(thought.text for thought in item.content or item.summary):
            messages.append({"role": "assistant", "content": "", "reasoning_content": text})
    elif isinstance(item, _FunctionCall):
        if last is None:
            messages.append(last := {"role": "assistant", "content": ""})
        call = tool_call(item.call_id, item.name, item.arguments)
        last.setdefault("tool_calls", []).append(merged(_less_item_keys(item.extras), call))
    elif isinstance(item, OpenAIMessage):
        has_thought = last and last.keys() == _THOUGHT_KEYS and not last["content"]
        if not (has_thought and item.role == "assistant"):
            messages.append({})
        messages[-1] |= _less_item_keys(item.whole())


def _less_item_keys(item: Json) -> Json:
    return {name: value for name, value in item.items() if name not in _ITEM_KEYS}
