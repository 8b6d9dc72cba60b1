"""What the traffic log says of a canary: its ratings, and the version that each session has."""

import json
from collections.abc import Iterator

from etude.schema.canary import Assignment, Rating
from etude.traffic.counts import SCORE
from etude.traffic.log import TrafficLog

_ASSIGNMENT = "json_extract(record, '$.canary')"
# Beside max(), SQLite takes the other columns from that row: here a session's last reply so far.
_RATINGS = f"""
    SELECT {_ASSIGNMENT}, '{{0}} ' || {{0}}, max(calls.at), said.at, {SCORE}, metadata
    FROM feedback AS said CROSS JOIN calls USING ({{0}})
    WHERE said.at >= :since AND NOT is_by_model AND (score NOTNULL OR correction NOTNULL)
        AND choice = 0 AND json_extract(record, '$.canary.canary') = :key AND {{1}}
    GROUP BY said.number ORDER BY said.number"""
_OF_REPLIES = _RATINGS.format("receipt", "true")
_OF_SESSIONS = _RATINGS.format("session", "said.receipt ISNULL AND calls.at <= said.at")


def ratings_of(log: TrafficLog, key: str, since: float) -> Iterator[Rating]:
    """People's scores of what was served, on either side, during the canary with this key."""
    for query in (_OF_REPLIES, _OF_SESSIONS):
        for assignment, *said, metadata in log.db.execute(query, {"key": key, "since": since}):
            about, served_at, given_at, score = said
            side = Assignment(**json.loads(assignment))
            yield Rating(side, about, served_at, given_at, float(score), json.loads(metadata))


def last_served(
    log: TrafficLog, session: str, since: float
) -> tuple[str, Assignment | None] | None:
    """The version and the side of a session's last reply, if it has had one since then."""
    query = f"""
        SELECT at, version, {_ASSIGNMENT} FROM calls WHERE session = ? ORDER BY number DESC LIMIT 1
    """
    at, version, assignment = log.db.execute(query, (session,)).fetchone() or (0, "", None)
    return (version, assignment and Assignment(**json.loads(assignment))) if at > since else None


def has_served(log: TrafficLog, version: str, since: float, *, in_session: bool = False) -> bool:
    query = "SELECT 1 FROM calls WHERE version = ? AND at > ? AND (session NOTNULL OR NOT ?)"
    return bool(log.db.execute(query, (version, since, in_session)).fetchone())
