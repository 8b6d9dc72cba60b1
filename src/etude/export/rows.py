"""Calls to the rows of an SFT or a preference file, as both TRL and `to_example` read them."""

import json
import re

from etude.chat.fitting import parsed_arguments
from etude.schema.records import Call, Json
from etude.schema.transcripts import shared_start, to_conversations

_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def sft_rows(calls: list[Call]) -> list[Json]:
    """A rollout's conversations. Each reply counts once, and any other assistant turn never."""
    rows, unused = [], [call for call in calls if not call.auxiliary]
    for conversation in to_conversations(calls):
        said, messages = conversation["messages"], []
        for at, message in enumerate(said):
            call = next(
                (c for c in unused if c.response == message and c.messages == said[:at]), None
            )
            if call:
                unused.remove(call)
            is_context = message["role"] == "assistant" and not call
            messages.append(_for_templates(message) | ({"weight": 0} if is_context else {}))
        if any(map(_is_reply, messages)):
            rows.append({"messages": messages, "tools": conversation.get("tools", [])})
    return rows


def preference_rows(chosen: list[Call], rejected: list[Call]) -> list[Json]:
    """A row for each two conversations that begin alike and then reply differently."""
    rows = []
    for better, worse in zip(sft_rows(chosen), sft_rows(rejected), strict=False):
        one, other = better["messages"], worse["messages"]
        at = _parting(one, other)
        if at and better["tools"] == worse["tools"]:
            sides = {"prompt": one[:at], "chosen": one[at:], "rejected": other[at:]}
            rows.append(sides | {"tools": better["tools"]})
    return rows


def for_datasets(rows: list[Json]) -> list[Json]:
    """The rows with one of each shape first, since `datasets` takes its types from a file's start.

    As text, the tools' schemas are safe from Arrow, which would give them all the same fields.
    """
    first = {_shape(row): at for at, row in reversed(list(enumerate(rows)))}
    leading = set(first.values())
    ordered = [rows[at] for at in sorted(range(len(rows)), key=lambda at: at not in leading)]
    for side in {"chosen", "rejected"} & ordered[0].keys():
        opening, *rest = ordered[0][side]
        # Messages with the same keys become Arrow structs, in which a date is text no longer.
        if "tool_calls" in opening or _DATE.match(str(opening["content"])):
            ordered[0] = ordered[0] | {side: [opening | {"weight": 1}, *rest]}
    if any(row["tools"] for row in rows):
        return [row | {"tools": json.dumps(row["tools"], ensure_ascii=False)} for row in ordered]
    return [{key: value for key, value in row.items() if key != "tools"} for row in ordered]


def _for_templates(message: Json) -> Json:
    # Chat templates know no `developer`, and want text, and a call's arguments as an object.
    role = "system" if message["role"] == "developer" else message["role"]
    plain = message | {"role": role, "content": message.get("content") or ""}
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [c | {"function": _with_object(c["function"])} for c in calls]
    return plain


def _with_object(function: Json) -> Json:
    arguments = parsed_arguments(function["arguments"])
    try:
        # Python reads NaN and 1e999, which are no JSON.
        json.dumps(arguments, allow_nan=False)
    except ValueError:
        return function
    return function | {"arguments": arguments} if isinstance(arguments, dict) else function


def _is_reply(message: Json) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


def _parting(one: list[Json], other: list[Json]) -> int | None:
    """Where the last replies are that both made to the same messages."""
    both = list(zip(one, other, strict=False))
    if all(_gist(ours) == _gist(theirs) for ours, theirs in both):
        return None
    shared = shared_start(one, other)
    return max((at for at, p in enumerate(both[: shared + 1]) if all(map(_is_reply, p))), default=0)


def _gist(message: Json) -> object:
    """A message without its tool calls' ids, which are not the model's choice."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return message["role"], message["content"], message.get("reasoning_content"), calls


def _shape(row: Json) -> frozenset[object]:
    return frozenset(
        (column, *sorted(message), isinstance(message["content"], str))
        for column, messages in row.items()
        if column != "tools"
        for message in messages
    )
