"""What every format is read into: exchanges with a model, verdicts on them, and what was left."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from etude.schema.errors import InputError, InvalidCode
from etude.schema.records import Json
from etude.utils.http import ApiError

# What reading a value of an unforeseen shape raises.
_MISSHAPEN = (TypeError, LookupError, AttributeError, RecursionError, OverflowError)


class Reason(Enum):
    """Why something was not taken."""

    ALREADY_THERE = "already in the project"
    REPLACED = "a later row rates the same reply"
    UNREADABLE_FILE = "the file cannot be read from here on"
    MALFORMED = "not valid in its format"
    UNKNOWN_FORM = "neither a call, an example nor feedback"
    UNSUPPORTED = "a request or a reply that Etude cannot serve"
    FAILED = "the call failed, or its reply is empty or broken off"
    NOT_A_CALL = "no call of a model"
    NO_CONTENT = "traced without its messages"
    NO_PARTNER = "a request without its response, or the reverse; give both files in one command"
    NO_HISTORY = "continues a conversation whose earlier part is missing"
    BAD_TIME = "its time is unclear; write it as 2026-01-31T09:30:00Z"
    NOT_KEPT = "older than traffic.keep_days, or of an erased user"
    UNKNOWN_ID = "feedback on no known reply or session; import its log, and then this file again"
    AMBIGUOUS_ID = "its id belongs to several calls"
    NO_VERDICT = "feedback with no score, correction or comment"
    BAD_SCORE = "its score is no number on the scale, and no thumb"
    NEEDS_SCALE = "the scale of its scores is unclear; give it, as in --scale 1-5"
    NEEDS_NAME = "there are scores of several names; choose one with --score NAME"
    OTHER_SCORE = "a score other than the one that --score names"
    MODEL_LABELLED = "a model's score, which is taken only if --score names it"


# What the user has to decide or fix before a whole file can be read.
REFUSALS = (Reason.UNREADABLE_FILE, Reason.NEEDS_SCALE, Reason.NEEDS_NAME)


class Skip(Exception):
    """Leaves a row, or a part of one. It is raised, or else yielded with its place."""

    def __init__(self, reason: Reason, detail: str = "", place: str = "") -> None:
        super().__init__(detail)
        self.reason, self.detail, self.place = reason, detail, place


@dataclass(frozen=True)
class Verdict:
    """Feedback as it was written. What a number means shows only beside the file's others."""

    place: str
    ids: tuple[str, ...] = ()  # of a reply or a trace
    session: str | None = None
    score: Any = None
    column: str = ""  # that the score stood in
    name: str = ""  # of the score, where a format has several kinds
    correction: Any = None
    comment: Any = None
    at: Any = None
    is_by_model: bool = False
    receipt: str | None = None  # known at once, if it stood in the call's row


@dataclass(frozen=True)
class Context:
    """Whose a call is. With `trace`, it may come in another row than the call."""

    trace: str | None = None
    user: str | None = None
    session: str | None = None
    metadata: Json = field(default_factory=dict)

    def within(self, outer: "Context") -> "Context":
        user, session = self.user or outer.user, self.session or outer.session
        return Context(self.trace or outer.trace, user, session, outer.metadata | self.metadata)


@dataclass(frozen=True)
class Exchange:
    """A request and its response, in any API's form. Half of one lacks either."""

    place: str
    request: Json | None
    response: Any
    ids: tuple[str, ...] = ()  # that feedback may know it by, besides the response's own
    context: Context = Context()
    at: Any = None
    model: str | None = None
    verdict: Verdict | None = None  # from the same row
    pair_id: str | None = None  # of a half, which the other has too
    is_summary: bool = False  # as of a whole trace: of use only if no row has the call itself


Entry = Exchange | Verdict | Context | Skip


def guarded(place: str, read: Callable[..., Iterable[Entry]], *arguments: Any) -> Iterator[Entry]:
    """The entries of a row or a span, ending in a `Skip` at a fault, so that the next is read."""
    try:
        yield from read(*arguments)
    except Skip as skip:
        yield Skip(skip.reason, skip.detail, place)
    except ApiError as error:
        yield Skip(Reason.UNSUPPORTED, str(error), place)
    except UnicodeEncodeError:
        yield Skip(Reason.MALFORMED, "it is not UTF-8, or holds half of a character", place)
    except InvalidCode:
        raise  # the redaction hook, without which nothing may be kept
    except (ValueError, InputError) as error:
        yield Skip(Reason.MALFORMED, str(error).removeprefix(f"{place}: "), place)
    except _MISSHAPEN as error:
        yield Skip(Reason.MALFORMED, f"a part is missing or of the wrong type ({error})", place)
