"""The texts around a tip: asking for one, reading it, and showing it."""

import re

from etude.schema.records import Json

# The embedder reads about this much from each end, at four characters a token.
_END_LENGTH = 400
_TAG = re.compile(r"</?\w+>")
_SENTENCE_END = re.compile(r"(?<=[^\d\s][.!?])\s")


def situation(messages: list[Json]) -> str:
    """A conversation's start, which has the task, and its end, which has the latest events."""
    text = "\n".join(_text(m) for m in messages if m["role"] not in ("system", "developer"))
    return text if len(text) <= 2 * _END_LENGTH else f"{text[:_END_LENGTH]}\n{text[-_END_LENGTH:]}"


def with_tips(messages: list[Json], tips: list[str]) -> list[Json]:
    """At the end, so that all before them is shared with the calls that have other tips."""
    lines = "\n".join(["Tips from earlier attempts:", *(f"- {tip}" for tip in tips)])
    *earlier, last = messages
    if last["role"] == "user":
        return [*earlier, last | {"content": f"{_text(last)}\n\n{lines}"}]
    return [*messages, {"role": "user", "content": lines}]


def request_for_tip(reward: float) -> str:
    return (
        f"The attempt is over, and its reward was {reward:.3g}. In one sentence, give yourself a "
        "tip for the next attempt: what to do again, or what to try instead."
    )


def read_tip(reply: str) -> str:
    """The first sentence, without the tags that the agent has taught the model to write."""
    return _SENTENCE_END.split(" ".join(_TAG.sub(" ", reply).split()), maxsplit=1)[0]


def _text(message: Json) -> str:
    return str(message.get("content") or "")
