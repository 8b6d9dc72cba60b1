"""The records of production: served calls, feedback on them, and the episodes that they make."""

from dataclasses import asdict, dataclass, field
from typing import Literal, Self
from unicodedata import normalize

from etude.schema.identity import digest
from etude.schema.records import Call, Json, Split, Task

BASE = "base"  # the version before any training
IMPORTED = "imported:"  # and then the name of the model that wrote the reply
GOOD_ABOVE = 0.5
_HELD_OUT_PERCENT = 10  # for each of validation and test


@dataclass(frozen=True)
class ServedCall:
    """One reply in production. Its call has no ids if it was imported or redacted."""

    receipt: str  # the reply's `id`, which a request's several choices share
    call: Call  # whose `index` is the choice
    version: str  # the content id of what wrote it, BASE, or IMPORTED and a name
    session: str | None = None
    user: str | None = None
    metadata: Json = field(default_factory=dict)
    # What else the request asked, as the chat API spells it: `tool_choice`, `stop`, and so on.
    options: Json = field(default_factory=dict)
    tokenizer: str = ""  # the base model's revision, if the call has its ids
    canary: Json | None = None  # the fields of its `Assignment`, if it was part of a canary's test

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        fields: Json = stored | {"call": Call(**stored["call"])}
        return cls(**fields)

    @property
    def request(self) -> Json:
        """A body that asks the same again, through the chat API or else the Completions API."""
        call = self.call
        if not call.is_chat:
            return self.options | {"prompt": call.messages[0]["content"]}
        asked = {"messages": call.messages, "tools": call.tools}
        return self.options | asked | {"response_format": call.response_format}

    @property
    def voter(self) -> str:
        """Who stands behind it, as a hash: the user, or else the session, or else the question."""
        return named_voter(self.user, self.session) or digest(self.call.messages)


def plain_name(name: str) -> str:
    """A name without the space around it, and with one spelling of each accented letter."""
    return normalize("NFC", name.strip())


def named_voter(user: str | None, session: str | None) -> str | None:
    return user_hash(user) if user else session_hash(session) if session else None


def user_hash(name: str) -> str:
    return digest("user", plain_name(name))


def session_hash(name: str) -> str:
    return digest("session", name)


def receipt_hash(receipt: str) -> str:
    return digest("receipt", receipt)


def split_of(voter: str) -> Split:
    """The split of a voter's traffic. It follows from the hash alone, and so never changes."""
    place = int(voter, 16) % 100
    return (
        "test" if place < _HELD_OUT_PERCENT else "val" if place < 2 * _HELD_OUT_PERCENT else "train"
    )


def is_liked(score: float | None) -> bool:
    return score is not None and score > GOOD_ABOVE


@dataclass(frozen=True)
class Feedback:
    """What someone said of a reply, or of a whole session."""

    at: float
    receipt: str | None = None
    session: str | None = None  # in place of a receipt
    score: float | None = None  # from 0 to 1
    correction: Json | None = None  # the right reply, as an assistant's message
    comment: str | None = None
    key: str | None = None  # makes a retry add nothing
    is_by_model: bool = False  # and so no evidence of what people think
    voter: str | None = None  # of a reply that had not ended, and so may never be in the log


@dataclass(frozen=True)
class Episode:
    """A reply or a session's replies, with the last word on them. It is a traffic run's task."""

    episode_id: str  # from its first receipt, so the same in every snapshot
    calls: list[ServedCall]
    score: float | None = None  # None is unrated
    correction: Json | None = None  # of the last reply
    labelled_by: Literal["people", "model"] | None = None

    @classmethod
    def from_task(cls, fields: Json) -> Self:
        stored = fields["episode"]
        return cls(**stored | {"calls": list(map(ServedCall.from_json, stored["calls"]))})

    @property
    def voter(self) -> str:
        return self.calls[0].voter

    def to_task(self) -> Task:
        """`voter` says whose it is in every file that the task reaches."""
        return Task(self.episode_id, {"voter": self.voter, "episode": asdict(self)})
