"""The texts around a tip: asking for one, reading it, and showing it."""

import re

from etude.chat.fitting import with_paragraph
from etude.schema.messages import Message

# The embedder reads about this much from each end, at four characters a token.
_END_LENGTH = 400
_TAG = re.compile(r"</?\w+>")
_SENTENCE_END = re.compile(r"(?<=[^\d\s][.!?])\s")


def situation(messages: list[Message]) -> str:
    """A conversation's start, which has the task, and its end, which has the latest events."""
    text = "\n".join(m.text for m in messages if m.role not in ("system", "developer"))
    return text if len(text) <= 2 * _END_LENGTH else f"{text[:_END_LENGTH]}\n{text[-_END_LENGTH:]}"


def with_tips(messages: list[Message], tips: list[str]) -> list[Message]:
    """Adds the tips at the end, so that all before them is shared with calls that have others."""
    lines = "\n".join(["Tips from earlier attempts:", *(f"- {tip}" for tip in tips)])
    *earlier, last = messages
    if last.role == "user":
        return [*earlier, with_paragraph(last, lines)]
    return [*messages, Message.of("user", lines)]


def request_for_tip(reward: float) -> str:
    return (
        f"The attempt is over, and its reward was {reward:.3g}. In one sentence, give yourself a "
        "tip for the next attempt: what to do again, or what to try instead."
    )


def read_tip(reply: str) -> str:
    """The first sentence, without the tags that the agent has taught the model to write."""
    return _SENTENCE_END.split(" ".join(_TAG.sub(" ", reply).split()), maxsplit=1)[0]
