"""Conversations that a user wrote, in the forms that OpenAI's and TRL's files have them."""

import json
import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from pydantic import ValidationError

from etude.data.rows import Row
from etude.rollouts.gateway.conversation import Function, Message
from etude.schema.errors import InputError
from etude.schema.records import Json

_FORMS = '{"messages": [...]}, or `prompt` with `chosen` and `rejected`, or with `completion`'
_MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*("role"|"content":.*"role")\s*:', re.DOTALL)


@dataclass(frozen=True)
class Turn:
    """A reply, with all that came before it."""

    messages: list[Json]
    reply: Json


@dataclass(frozen=True)
class Example:
    """Each side holds the replies to learn from, in order."""

    chosen: list[Turn]
    rejected: list[Turn]  # empty unless it is a pair
    tools: list[Json]

    @property
    def question(self) -> Turn:
        """What it is asked when held out: where a pair parts, or else its last reply."""
        return self.chosen[0] if self.rejected else self.chosen[-1]


def to_example(row: Row) -> Example:
    values = {key: value for key, value in row.values.items() if value is not None}
    # A spreadsheet's headers are often capitalised.
    values = {key.lower(): value for key, value in values.items()} | values
    try:
        tools = [_tool(tool) for tool in _as_list(values.get("tools") or [], "tools")]
        if "chosen" in values or "rejected" in values:
            return Example(*_sides(values), tools)
        if str(values.get("label")).lower() == "false":
            raise ValueError("`label` is false, so this is a reply to avoid. Remove such rows")
        if "messages" in values:
            messages = _messages(_as_list(values["messages"], "messages"), "messages")
            return Example(_turns(messages, 0, "messages"), [], tools)
        if "prompt" in values and "completion" in values:
            prompt = _side(values, "prompt", "user")
            whole = prompt + _side(values, "completion", "assistant")
            return Example(_turns(whole, len(prompt), "completion"), [], tools)
        raise ValueError(
            f"an example is {_FORMS}, but this has {', '.join(row.values) or 'no fields'}. "
            "Rename its fields"
        )
    except ValueError as error:
        raise InputError(f"{row.place}: {error}.") from None


def _sides(values: Json) -> tuple[list[Turn], list[Turn]]:
    prompt = _side(values, "prompt", "user") if "prompt" in values else []
    sides = [_side(values, name, "assistant") for name in ("chosen", "rejected")]
    # Many data sets repeat the prompt in both sides, or have it only there.
    whole = [side if all(m in side for m in prompt) else prompt + side for side in sides]
    shared = len(list(takewhile(lambda both: both[0] == both[1], zip(*whole, strict=False))))
    if whole[0] == whole[1]:
        shared = len(whole[0]) - 1
    if not shared:
        raise ValueError("`chosen` and `rejected` need a `prompt`, or the same first message")
    return _turns(whole[0], shared, "chosen"), _turns(whole[1], shared, "rejected")


def _side(values: Json, name: str, role: str) -> list[Json]:
    given = values.get(name)
    if isinstance(given, int | float) and not isinstance(given, bool):
        given = str(given)
    if isinstance(given, str) and _MESSAGES_AS_TEXT.match(given):
        given = _as_list(given, name)
    if isinstance(given, str):
        if not given.strip() and name != "rejected":
            raise ValueError(f"`{name}` is empty")
        return [{"role": role, "content": given}]
    if not given or not isinstance(given, list | dict):
        raise ValueError(f"`{name}` must be a text or a list of messages")
    return _messages(given if isinstance(given, list) else [given], name)


def _turns(messages: list[Json], start: int, name: str) -> list[Turn]:
    """`weight: 0` marks a reply as context only. So is a greeting before the first user's."""
    first_user = next((at for at, m in enumerate(messages) if m["role"] == "user"), 0)
    plain = [{key: value for key, value in m.items() if key != "weight"} for m in messages]
    turns = [
        Turn(plain[:at], plain[at])
        for at, message in enumerate(messages)
        if at >= max(start, first_user + 1)
        and message["role"] == "assistant"
        and message.get("weight") != 0
    ]
    if not turns:
        raise ValueError(f"`{name}` has no assistant's reply to a prompt, so nothing to learn from")
    return turns


def _messages(given: list[Any], name: str) -> list[Json]:
    messages = []
    for number, message in enumerate(given, 1):
        where = f"message {number} of `{name}`"
        if not isinstance(message, dict):
            raise ValueError(f'{where} must be an object like {{"role": ..., "content": ...}}')
        if (weight := message.get("weight")) not in (None, 0, 1):
            raise ValueError(f"{where} has the weight {weight!r}, which can only be 0 or 1")
        if isinstance(calls := message.get("tool_calls"), list):
            calls = [_with_arguments_as_text(call) for call in calls]
        try:
            plain = Message.model_validate(message | {"tool_calls": calls}).plain()
        except ValidationError as error:
            raise ValueError(f"{where}: {_first_problem(error)}") from None
        messages.append(plain | ({"weight": 0} if weight == 0 else {}))
    return messages


def _with_arguments_as_text(call: Any) -> Any:
    """Transformers' own format has them as an object."""
    match call:
        case {"function": {"arguments": dict(arguments)} as function}:
            text = json.dumps(arguments, ensure_ascii=False)
            return call | {"function": {**function, "arguments": text}}
    return call


def _tool(tool: Any) -> Json:
    try:
        is_wrapped = isinstance(tool, dict) and "function" in tool
        return Function.model_validate(tool["function"] if is_wrapped else tool).tool()
    except ValidationError as error:
        raise ValueError(f"`tools`: {_first_problem(error)}") from None


def _as_list(given: Any, name: str) -> list[Any]:
    """A table's cell holds it as JSON text."""
    try:
        found = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, list):
        raise ValueError(f"`{name}` must be a list")
    return found


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    text = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return " ".join(filter(None, [".".join(map(str, problem["loc"])), text[0].lower() + text[1:]]))
