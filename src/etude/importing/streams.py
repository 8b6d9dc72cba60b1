"""A streamed response, put together again as its API would have sent it whole."""

import json
import re
from typing import Any

from etude.importing.entries import Reason, Skip
from etude.schema.records import Json

_EVENTS = re.compile(r"(:.*\s+)*(event: ?\S+\s+)?data: ?\{")
_DATA = re.compile(r"^data: ?(\{.*)", re.MULTILINE)


def whole(response: Any) -> Any:
    """Takes a list of chunks or the text of server-sent events, and leaves all else as it is."""
    if isinstance(response, str) and _EVENTS.match(response.lstrip()):
        response = list(map(json.loads, _DATA.findall(response)))
    match response:
        case [{"choices": list()}, *_]:
            return _chat([chunk for chunk in response if chunk != "[DONE]"])
        case [{"type": "message_start", "message": message}, *events]:
            return _message(message, events)
        case [{"type": "response.created"}, *_, {"response": {"output": [_, *_]} as last}]:
            return last
        case [{"type": "response.created"}, *_]:
            raise Skip(Reason.FAILED)
    return response


def _chat(chunks: list[Json]) -> Json:
    response: Json = {}
    choices: dict[int, Json] = {}
    calls: dict[tuple[int, int], Json] = {}
    for chunk in chunks:
        response |= {name: value for name, value in chunk.items() if value}
        for part in chunk.get("choices", []):
            at, delta = part.get("index", 0), part.get("delta") or {}
            choice = choices.setdefault(at, {"message": {"role": "assistant", "tool_calls": []}})
            _extend(choice["message"], delta, "content", "refusal", "reasoning_content")
            _extend(choice, part, "finish_reason")
            for piece in delta.get("tool_calls") or []:
                if (key := (at, piece.get("index", 0))) not in calls:
                    calls[key] = {"id": piece.get("id"), "function": {}}
                    choice["message"]["tool_calls"].append(calls[key])
                _extend(calls[key]["function"], piece.get("function") or {}, "name", "arguments")
    if not all(choice.get("finish_reason") for choice in choices.values()):
        raise Skip(Reason.FAILED)
    return response | {"choices": [choices[at] for at in sorted(choices)]}


def _message(message: Json, events: list[Json]) -> Json:
    blocks: list[Json] = []
    for event in events:
        match event:
            case {"type": "content_block_start", "content_block": block}:
                blocks.append(dict(block))
            case {"type": "content_block_delta", "index": at, "delta": delta}:
                _extend(blocks[at], delta, "text", "thinking", "partial_json")
            case {"type": "message_delta", "delta": delta}:
                usage = message.get("usage", {}) | event.get("usage", {})
                message = message | delta | {"usage": usage}
    if not message.get("stop_reason"):
        raise Skip(Reason.FAILED)
    for block in blocks:
        if arguments := block.pop("partial_json", None):
            block["input"] = json.loads(arguments)
    return message | {"content": blocks}


def _extend(texts: Json, delta: Json, *names: str) -> None:
    texts |= {name: (texts.get(name) or "") + delta[name] for name in names if delta.get(name)}
