"""Finds what a chat template leaves out of a written turn, by giving it markers to write."""

import json
from dataclasses import dataclass
from typing import Any

from etude.chat.renderer import END_THINK, THINK, Refused, Renderer
from etude.chat.turns import TurnWriter
from etude.schema.queries import tool_call
from etude.schema.records import Json
from etude.schema.sampling import ChatFormat


@dataclass(frozen=True)
class _Marked:
    """A turn of the same shape, with a marker for each of its texts."""

    messages: list[Json]  # the reply too
    tools: list[Json]
    places: dict[str, str]  # by marker


class WholeTurnWriter:
    """Writes all of a turn or refuses it. Past reasoning may go, as it does when the model runs."""

    def __init__(
        self, writer: TurnWriter, chat: ChatFormat, renderer: Renderer, thinking: bool | None
    ) -> None:
        self._writer, self._chat, self._thinking = writer, chat, thinking
        self._reasons = renderer.reasons
        self._omitted: dict[str, list[str]] = {}  # by the turn's shape

    def ids(
        self, messages: list[Json], tools: list[Json], reply: Json
    ) -> tuple[list[int], list[int]]:
        if self._reasons and self._thinking is not False:
            reply = _with_reasoning_apart(reply)
        if "reasoning_content" in reply and (self._thinking is False or not self._reasons):
            why = (
                "`enable_thinking` is false" if self._reasons else "this model has no place for it"
            )
            raise Refused(
                f"a reply has reasoning (`reasoning_content`, `reasoning` or `thinking`), but "
                f"{why}. Remove it, move it into the reply's text, or train a model that reasons.",
                "messages",
            )
        marked = _marked([*messages, reply], tools)
        omitted = self._omissions(marked)
        # SmolLM3's template, for one, knows reasoning only as a part of the text.
        if omitted and "reasoning_content" in reply:
            marked.messages[-1], reply = map(_with_reasoning_inside, (marked.messages[-1], reply))
            omitted = self._omissions(marked)
        if omitted:
            raise Refused(
                f"the model's chat template leaves out {omitted[0]}. Remove it, move it into a "
                "message's text, or train a model whose template writes it.",
                "messages",
            )
        return self._writer.ids(messages, tools, reply)

    def _omissions(self, marked: _Marked) -> list[str]:
        if (shape := json.dumps([marked.messages, marked.tools])) not in self._omitted:
            prompt, reply = self._writer.ids(
                marked.messages[:-1], marked.tools, marked.messages[-1]
            )
            text = self._chat.decode(prompt + reply)
            self._omitted[shape] = [place for m, place in marked.places.items() if m not in text]
        return self._omitted[shape]


def _marked(messages: list[Json], tools: list[Json]) -> _Marked:
    places: dict[str, str] = {}

    def mark(place: str) -> str:
        places[marker := f"mark{len(places)}x"] = place
        return marker

    # One assistant needs no name, and a tool's message repeats that of its call.
    assistants = {m.get("name") for m in messages if m["role"] == "assistant"} - {None}
    needless = {"tool", "assistant"} if len(assistants) < 2 else {"tool"}
    marked = []
    for number, message in enumerate(messages, 1):
        role, is_reply = message["role"], number == len(messages)
        where = f"of message {number}, the {role}'s"
        own: dict[str, Any] = {
            "role": role,
            "content": message["content"] and mark(f"the text {where}"),
        }
        if name := message.get("name"):
            own["name"] = name if role in needless or name == role else mark(f"the `name` {where}")
        if "reasoning_content" in message:
            own["reasoning_content"] = mark(f"the reasoning {where}") if is_reply else "past"
        # Some templates check an id's length.
        own |= {"tool_call_id": "0" * 9} if "tool_call_id" in message else {}
        if calls := message.get("tool_calls"):
            place = f"the `tool_calls` {where}"
            own["tool_calls"] = [
                tool_call("0" * 9, mark(place), json.dumps({"a": mark(place)})) for _ in calls
            ]
        marked.append(own)
    schema = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
    functions = [{"name": mark("`tools`"), "description": "a", "parameters": schema} for _ in tools]
    return _Marked(marked, [{"type": "function", "function": each} for each in functions], places)


def _with_reasoning_apart(reply: Json) -> Json:
    """Or a template that opens the reasoning itself would open it twice."""
    text = (reply["content"] or "").lstrip()
    if "reasoning_content" in reply or not (text.startswith(THINK) and END_THINK in text):
        return reply
    reasoning, _, content = text.removeprefix(THINK).partition(END_THINK)
    if not reasoning.strip():
        return reply
    return reply | {"content": content.lstrip(), "reasoning_content": reasoning.strip()}


def _with_reasoning_inside(reply: Json) -> Json:
    text = f"{THINK}\n{reply['reasoning_content']}\n{END_THINK}\n\n{reply['content'] or ''}"
    return {k: v for k, v in reply.items() if k != "reasoning_content"} | {"content": text}
