"""A row's values under any of their usual names: ids, times, and whose it is."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, cast

from dateutil import parser as dates

from etude.data.examples.fields import is_blank, is_missing, parsed, snake_case
from etude.importing.entries import Context, Reason, Skip
from etude.schema.records import Json
from etude.schema.traffic import plain_name

REPLY_IDS = (
    *("receipt", "response_id", "completion_id", "reply_id", "message_id", "observation_id"),
    *("span_id", "request_id", "custom_id", "call_id", "log_id"),
)
TIMES = (
    *("timestamp", "time", "ts", "at", "created_at", "created", "start_time", "started_at"),
    *("request_time", "request_created_at", "timestamp_ms", "datetime", "date"),
)
USERS = (
    *("x_etude_user", "user", "user_id", "end_user", "end_user_id", "username"),
    *("customer_id", "safety_identifier"),
)
SESSIONS = ("x_etude_session", "session", "session_id", "conversation_id", "thread_id", "chat_id")

_SECRET_NAME = re.compile(
    r"(^|_)(auth|authori[sz]ation|(api)?key|token|secret|password|cookie|credentials?)(_|$)"
)
_SECRET = re.compile(r"\b(Bearer|Basic) [\w+/=.-]{16}|\bsk-[\w-]{8}")
_YEARS_2000_TO_2100 = (946_684_800, 4_102_444_800)


class Columns(dict[str, Any]):
    """An object, or one as JSON text, with its names in snake case. Anything else is empty."""

    def __init__(self, given: Any) -> None:
        self.given: Json = found if isinstance(found := parsed(given), dict) else {}
        super().__init__({snake_case(name): value for name, value in self.given.items()})

    def has(self, *names: str) -> bool:
        return not self.keys().isdisjoint(names)

    def first(self, *names: str) -> Any:
        return next((self[n] for n in names if n in self and not is_blank(self[n])), None)

    def ids(self, *names: str) -> tuple[str, ...]:
        return tuple(filter(None, (_id(self[name]) for name in names if name in self)))

    def id(self, *names: str) -> str | None:
        return next(iter(self.ids(*names)), None)


def _id(value: Any) -> str | None:
    value = value.get("id") if isinstance(value, dict) else value
    if is_missing(value) or isinstance(value, list | bool):
        return None
    # pandas writes 17 as 17.0 in a column that has a gap.
    return re.sub(r"^(\d+)\.0$", r"\1", plain_name(str(value)))


def context_of(*sources: Columns, trace: str | None = None) -> Context:
    """Who asked, as the first of `sources` says that does, or else its headers or metadata."""
    metadata = [Columns(source.get("metadata")) for source in sources]
    headers = [Columns(s.first("headers", "request_headers", "extra_headers")) for s in sources]
    user, session = (
        next(filter(None, (each.id(*names) for each in (*headers, *sources, *metadata))), None)
        for names in (USERS, SESSIONS)
    )
    labels = {name: value for each in reversed(metadata) for name, value in each.given.items()}
    return Context(trace, user, session, {k: v for k, v in labels.items() if _is_label(k, v)})


def _is_label(name: str, value: object) -> bool:
    # Proxies keep keys and whole headers in a request's metadata.
    is_secret = _SECRET_NAME.search(snake_case(name)) or _SECRET.search(str(value))
    return isinstance(value, str | int | float) and not is_secret


def read_time(given: Any) -> float | None:
    """Seconds since 1970, from a date or from such a count in any unit. With no zone it is UTC."""
    if is_missing(given) or given in (0, "0"):
        return None
    text, (earliest, latest) = str(given).strip(), _YEARS_2000_TO_2100
    with suppress(ValueError, OverflowError):
        for per_second in (1, 1e3, 1e6, 1e9):
            if earliest <= (seconds := float(text) / per_second) < latest:
                return seconds
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        time = _written_date(text)
    # Programs write the year 1 or 9999 for "none".
    if not earliest <= (seconds := time.replace(tzinfo=time.tzinfo or UTC).timestamp()) < latest:
        raise Skip(Reason.BAD_TIME, repr(text[:40]))
    return seconds


def _written_date(text: str) -> datetime:
    """A date that is the same whichever of day and month is first, and that lacks no part."""
    with suppress(ValueError, OverflowError):
        one, other = (
            dates.parse(
                text[:100],
                default=datetime(2000 + n, 1 + n, 1 + n),
                dayfirst=bool(n) and not re.match(r"\d{4}", text),
                tzinfos=_offset,
            )
            for n in (0, 1)
        )
        if one == other:
            return cast(datetime, one)
    raise Skip(Reason.BAD_TIME, repr(text[:40]))


def _offset(zone: str | None, seconds: int | None) -> int:
    if zone and seconds is None:
        raise ValueError(f"{zone} may be one of several zones")
    return seconds or 0
