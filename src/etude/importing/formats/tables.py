"""Rows of feedback, and the feedback that stands in a call's own row."""

from collections.abc import Iterator
from dataclasses import replace

from etude.importing.columns import REPLY_IDS, SESSIONS, TIMES, Columns
from etude.importing.entries import Entry, Reason, Skip, Verdict
from etude.importing.scores import FLAGS, LABELS, is_score

_SCORES = ("score", "rating", "user_score", "user_rating", "feedback_score", "stars", "reward")
_EITHER = ("feedback", "user_feedback")  # a score, a comment, or an object with both
_CORRECTIONS = ("correction", "corrected", "corrected_reply", "corrected_response")
_COMMENTS = ("comment", "comments", "feedback_text", "feedback_comment")
VERDICTS = (*_SCORES, *FLAGS, *_EITHER, *_CORRECTIONS, *_COMMENTS)


def is_feedback(row: Columns, score: str | None) -> bool:
    has_verdict = row.has(*VERDICTS, *LABELS, "value", score or "")
    return has_verdict and row.has("id", "trace_id", *REPLY_IDS, *SESSIONS)


def read_feedback(place: str, row: Columns, score: str | None) -> Iterator[Entry]:
    # Beside a column that names the reply, `id` is the feedback's own.
    ids = row.ids(*REPLY_IDS) or row.ids("trace_id" if row.has("trace_id", *REPLY_IDS) else "id")
    if not (verdict := verdict_in(place, row, score, *LABELS, "value")):
        raise Skip(Reason.NO_VERDICT)
    yield replace(verdict, ids=ids, session=row.id(*SESSIONS), at=row.first(*TIMES))


def verdict_in(place: str, row: Columns, score: str | None, *more: str) -> Verdict | None:
    """What the row says of a reply. `score` is the column that the user named, if any."""
    said = row.first(*_EITHER)
    if inner := Columns(said):
        return verdict_in(place, inner, score, *LABELS, "value")
    names = [*_SCORES, *FLAGS, *(_EITHER if is_score(said) else ()), *more]
    names = [score] if score and score in row else names
    column = next((name for name in names if row.first(name) is not None), "")
    verdict = Verdict(
        place,
        score=row.get(column) if column else None,
        column=column,
        name=row.id("metric", "score_name", "name" if column == "value" else "") or "",
        correction=row.first(*_CORRECTIONS),
        comment=row.first(*_COMMENTS) or (None if is_score(said) else said),
    )
    is_empty = verdict.score is None and verdict.correction is None and verdict.comment is None
    return None if is_empty else verdict
