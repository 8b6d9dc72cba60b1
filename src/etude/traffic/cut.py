"""A cut of the traffic log: the calls whose feedback window has closed, and the feedback so far."""

import math
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median_low

from etude.config.plans import TrafficCut
from etude.config.settings import TrafficSettings
from etude.schema.errors import NotEnoughData
from etude.schema.identity import digest
from etude.schema.records import Split
from etude.schema.traffic import session_hash, split_of
from etude.traffic.log import TrafficLog

_LEAST_CAP = 20
_CAP_IN_MEDIANS = 3
_FEWEST_VOTERS: dict[Split, int] = {"train": 1, "val": 1, "test": 2}
_PURPOSES: dict[Split, str] = {"train": "training", "val": "validation", "test": "the test"}
_MOST_REPLIES = 256  # in an episode, since a client may use one session's name for ever

# These hold no records, so SQLite can sort them on the disk. An episode is named by its `head`,
# the number of its first reply.
_TABLES = {
    "said": """
        SELECT number, at, receipt, iif(receipt IS NULL, session, NULL) AS session,
            (score IS NOT NULL OR correction IS NOT NULL) AND NOT is_by_model AS rates
        FROM feedback WHERE number <= :last_feedback AND at <= :until""",
    "served": """
        SELECT number, receipt, choice, at, voter, nullif(session, '') AS session,
            CASE WHEN session != '' THEN voter = session_voter(session) END AS lacks_user
        FROM calls WHERE number <= :last_call AND +at <= :until""",
    "sessions": """
        SELECT ends.*, calls.voter FROM (
            SELECT session, max(at) AS ended, min(iif(lacks_user, NULL, number)) AS named
            FROM served WHERE session IS NOT NULL GROUP BY session
        ) AS ends LEFT JOIN calls ON calls.number = named""",
    "replies": """
        SELECT number, receipt, choice, at, session,
            iif(lacks_user AND named, sessions.voter, served.voter) AS voter,
            iif(lacks_user, named, NULL) AS user_from,
            coalesce(ended, at) <= :closed AS is_closed,
            CASE WHEN choice THEN NULL
                WHEN receipt IN (SELECT receipt FROM said WHERE rates AND receipt IS NOT NULL)
                THEN 'reply'
                WHEN session IN (SELECT session FROM said WHERE rates AND session IS NOT NULL)
                THEN 'session'
            END AS rated_as
        FROM served LEFT JOIN sessions USING (session)""",
    "members": f"""
        SELECT number, at, user_from, first_value(number)
            OVER (PARTITION BY session, voter, place / {_MOST_REPLIES} ORDER BY place) AS head
        FROM (
            SELECT *, row_number() OVER (PARTITION BY session, voter ORDER BY at, number) - 1 place
            FROM replies WHERE rated_as = 'session'
        )""",
}
_EPISODES = """
    CREATE TEMP VIEW episodes AS SELECT * FROM replies
    WHERE rated_as IS NOT 'session' OR number IN (SELECT head FROM members)"""
# A row's number is never given again, and its time tells it from another log's.
_CHECKSUM = "count(*), sum((number * 2654435761 + CAST(at * 1000 AS INTEGER)) % 4294967291)"


@dataclass(frozen=True)
class Survey:
    """What a cut holds, and what it leaves for later."""

    identity: str  # which neither time nor traffic that is still in its window changes
    replies: int
    rated: dict[str, int]  # episodes, by voter
    open_replies: int
    open_rated: int

    def episodes(self, split: Split) -> int:
        return sum(count for voter, count in self.rated.items() if split_of(voter) == split)

    def __str__(self) -> str:
        rated = ", ".join(f"{self.episodes(split):,} for {use}" for split, use in _PURPOSES.items())
        return (
            f"Replies whose window has closed: {self.replies:,}. Rated episodes among them: "
            f"{rated}. Still inside traffic.wait_hours: {self.open_replies:,} replies, with "
            f"{self.open_rated:,} rated episodes."
        )

    @property
    def shortfall(self) -> dict[Split, int]:
        """How many more voters with a rated episode each split needs."""
        voters = Counter(map(split_of, self.rated))
        return {s: least - voters[s] for s, least in _FEWEST_VOTERS.items() if voters[s] < least}

    def check(self) -> None:
        if needs := [f"{n} more for {_PURPOSES[split]}" for split, n in self.shortfall.items()]:
            is_empty = not self.replies + self.open_replies
            raise NotEnoughData(
                f"there is too little traffic to learn from. {self} It needs ratings from other "
                f"users or sessions: {', '.join(needs)}. One in ten of them is held out for "
                "validation, and one in ten for the test."
                + " Add traffic with `etude serve --record` or `etude import`."
                * is_empty
            )


def find_cut(log: TrafficLog, settings: TrafficSettings) -> TrafficCut:
    """The cut as of now, or as of `until`."""
    last_call, newest, last_feedback = log.db.execute(
        "SELECT (SELECT max(number) FROM calls), (SELECT max(at) FROM calls), "
        "(SELECT max(number) FROM feedback)"
    ).fetchone()
    until = settings.until and settings.until.timestamp()
    closed = min(time.time(), until or math.inf) - settings.wait_hours * 3600
    return TrafficCut(
        last_call=last_call or 0,
        last_feedback=last_feedback or 0,
        # With no wait, also what a server whose clock is ahead has written.
        closed=closed if settings.wait_hours else newest or 0,
        until=until,
    )


@contextmanager
def indexed(log: TrafficLog, cut: TrafficCut) -> Iterator[sqlite3.Connection]:
    """One unchanging view of the log, with temporary tables of the cut's episodes."""
    db, bounds = log.db, cut.model_dump() | {"until": cut.until or math.inf}
    db.create_function("session_voter", 1, session_hash)
    db.execute("BEGIN")
    try:
        for name, query in _TABLES.items():
            db.execute(f"CREATE TEMP TABLE {name} AS {query}", bounds)
        db.execute(_EPISODES)
        yield db
    finally:
        db.rollback()


def survey(log: TrafficLog, cut: TrafficCut) -> Survey:
    with indexed(log, cut) as db:
        calls = db.execute(f"SELECT {_CHECKSUM} FROM replies WHERE is_closed").fetchone()
        feedback = db.execute(
            f"SELECT {_CHECKSUM} FROM said "
            "WHERE receipt IN (SELECT receipt FROM replies WHERE is_closed) "
            "OR session IN (SELECT session FROM sessions WHERE ended <= ?)",
            (cut.closed,),
        ).fetchone()
        waiting = db.execute(
            "SELECT (SELECT count(*) FROM replies WHERE NOT is_closed), "
            "(SELECT count(rated_as) FROM episodes WHERE NOT is_closed)"
        ).fetchone()
        return Survey(digest(calls, feedback), calls[0], rated_by_voter(db), *waiting)


def rated_by_voter(db: sqlite3.Connection) -> dict[str, int]:
    query = "SELECT voter, count(*) FROM episodes WHERE is_closed AND rated_as NOTNULL GROUP BY 1"
    return dict(db.execute(query))


def newly_rated(log: TrafficLog, cut: TrafficCut, earlier: TrafficCut | None) -> int:
    """How many of the cut's rated episodes the earlier one did not have as such."""

    def rated(of: TrafficCut) -> set[int]:
        with indexed(log, of) as db:
            query = "SELECT number FROM episodes WHERE is_closed AND rated_as NOTNULL"
            return {head for (head,) in db.execute(query)}

    return len(rated(cut) - (rated(earlier) if earlier else set()))


def quotas(rated: Mapping[str, int]) -> dict[str, int]:
    """How many of each voter's rated episodes may be drawn, so that none outvotes the rest.

    That is a few times a typical voter's, and at most as many as all others in its split have.
    """
    cap = max(_LEAST_CAP, _CAP_IN_MEDIANS * median_low(rated.values() or [0]))
    capped = {voter: min(count, cap) for voter, count in rated.items()}
    totals = Counter[Split]()
    for voter, count in capped.items():
        totals[split_of(voter)] += count
    return {v: min(count, totals[split_of(v)] - count or count) for v, count in capped.items()}
