"""A rollout as a list of turns, of a size that a page can hold."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from etude.schema.records import Call, Json, Span
from etude.schema.transcripts import Transcript, already_shown, tool_calls_in

_CHARACTERS = 1200
_TURNS = 30

Kind = Literal["prompt", "reply", "tool", "note"]


@dataclass(frozen=True)
class Excerpt:
    head: str
    cut: int = 0  # how many characters come between
    tail: str = ""


@dataclass(frozen=True)
class Turn:
    kind: Kind
    label: str
    text: str
    is_first_difference: bool = False

    @property
    def excerpt(self) -> Excerpt:
        return excerpt(self.text)


def excerpt(value: object, limit: int = _CHARACTERS) -> Excerpt:
    """Keeps both ends: an answer tends to be at the last."""
    text = _text(value)
    if len(text) <= limit:
        return Excerpt(text)
    return Excerpt(text[: limit - limit // 3], len(text) - limit, text[-(limit // 3) :])


def abridged(turns: list[Turn]) -> list[Turn]:
    if (cut := len(turns) - _TURNS) <= 1:
        return turns
    gap = Turn("note", "cut", f"{cut:,} turns are left out here.")
    return [*turns[: _TURNS // 2], gap, *turns[-_TURNS // 2 :]]


def turns_of(transcript: Transcript) -> list[Turn]:
    """A call's history is left out if earlier calls have shown it."""
    turns: list[Turn] = []
    shown: list[list[Json]] = []
    events: list[Call | Span] = [*transcript.calls, *transcript.spans]
    for event in sorted(events, key=lambda event: event.started_at):
        if isinstance(event, Call):
            turns += _call_turns(event, shown)
            shown.append([*event.messages, event.response])
        elif (event.kind, event.name) != ("reward", "final"):
            attributes = f" {_text(event.attributes)}" * bool(event.attributes)
            turns.append(Turn("note", event.kind, event.name + attributes))
    return turns


def _call_turns(call: Call, shown: list[list[Json]]) -> Iterator[Turn]:
    known = already_shown(call.messages, shown)
    if call.tools and not known:
        yield Turn("prompt", "tools", ", ".join(tool["function"]["name"] for tool in call.tools))
    for message in call.messages[known:]:
        role = message["role"]
        yield from message_turns(message, "tool" if role == "tool" else "prompt", role)
    speaker = "auxiliary model" if call.auxiliary else call.agent or "model"
    ending = ", at max_tokens" * (call.finish_reason == "length")
    yield from message_turns(call.response, "reply", speaker + ending)


def message_turns(message: Json, kind: Kind, label: str) -> Iterator[Turn]:
    uses = tool_calls_in(message)
    if reasoning := message.get("reasoning_content"):
        yield Turn(kind, "reasoning", _text(reasoning))
    if (content := message.get("content")) or not uses:
        yield Turn(kind, label, _text(content or ""))
    for use in uses:
        yield Turn(kind, "tool call", use)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
