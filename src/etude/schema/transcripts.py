"""A rollout with its calls and spans, and its text for a terminal."""

from collections.abc import Iterator
from dataclasses import dataclass

from etude.schema.display import json_text, printable
from etude.schema.records import (
    Call,
    Json,
    Rollout,
    Span,
)

_SPAN_WIDTH = 300


@dataclass(frozen=True)
class Transcript:
    """A rollout with all that its last attempt recorded. Printing it shows the conversation."""

    rollout: Rollout
    calls: list[Call]
    spans: list[Span]

    def __str__(self) -> str:

        return transcript_text(self)


def transcript_text(transcript: Transcript) -> str:
    rollout = transcript.rollout
    lines = [
        f"Rollout {rollout.rollout_id} ({rollout.version}, {rollout.split})",
        f"Task: {json_text(rollout.task)}",
    ]
    shown: list[list[Json]] = []
    events: list[Call | Span] = [*transcript.calls, *transcript.spans]
    for event in sorted(events, key=lambda event: event.started_at):
        if isinstance(event, Call):
            lines += _call_lines(event, shown)
            shown.append([*event.messages, event.response])
        elif event.name != "final" or event.kind != "reward":
            lines += [
                "",
                f"{event.kind} {event.name}: {json_text(event.attributes):.{_SPAN_WIDTH}}",
            ]
    reward = "no reward" if rollout.reward is None else f"reward {rollout.reward:g}"
    metrics = "".join(f", {name} {value:g}" for name, value in rollout.metrics.items())
    lines += ["", f"Result: {rollout.status}, {reward}{metrics}"]
    lines += [f"Error: {rollout.error}"] if rollout.error else []
    return printable("\n".join(lines))


def _call_lines(call: Call, shown: list[list[Json]]) -> Iterator[str]:
    notes = [
        call.agent,
        f"{call.prompt_tokens} + {call.completion_tokens} tokens",
        call.finish_reason,
        call.auxiliary and "auxiliary",
    ]
    yield f"\nCall {call.index} ({', '.join(note for note in notes if note)})"
    known = already_shown(call.messages, shown)
    if call.tools and not known:
        yield _entry("tools", ", ".join(tool["function"]["name"] for tool in call.tools))
    tips = [{"role": "tips", "content": "\n".join(call.tips)}] if call.tips else []
    for message in list[Json]([*call.messages[known:], *tips, call.response]):
        if reasoning := message.get("reasoning_content"):
            yield _entry("reasoning", reasoning)
        if (content := message.get("content")) is not None:
            yield _entry(
                message["role"], content if isinstance(content, str) else json_text(content)
            )
        for use in tool_calls_in(message):
            yield _entry("tool call", use)


def already_shown(messages: list[Json], shown: list[list[Json]]) -> int:
    """How many of the messages start one of the `shown` conversations too."""
    return max((_repeated(earlier, messages) for earlier in shown), default=0)


def _repeated(earlier: list[Json], messages: list[Json]) -> int:
    """A client sends a reply back with fields added or dropped, so only what is shown counts."""
    pairs = list(zip(earlier, messages, strict=False))
    differing = (at for at, (one, other) in enumerate(pairs) if _gist(one) != _gist(other))
    return next(differing, len(pairs))


def _gist(message: Json) -> tuple[str, object, list[str]]:
    return message["role"], message.get("content") or "", tool_calls_in(message)


def tool_calls_in(message: Json) -> list[str]:
    uses = message.get("tool_calls") or []
    return ["{name}({arguments})".format(**use["function"]) for use in uses]


def _entry(label: str, text: str) -> str:
    return f"  {label + ':':<11}" + text.replace("\n", "\n" + " " * 13)
