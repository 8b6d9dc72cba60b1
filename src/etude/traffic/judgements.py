"""A judge's scores of replies, kept in the log so that each is paid for once."""

import sqlite3
from collections.abc import Mapping, Sequence
from statistics import fmean

from etude.schema.records import Json
from etude.schema.traffic import is_liked
from etude.traffic.episodes import Reply
from etude.traffic.log import TrafficLog

_TABLE = """
CREATE TABLE IF NOT EXISTS judgements (
    judge TEXT, receipt TEXT, choice INTEGER, score REAL NOT NULL,
    PRIMARY KEY (judge, receipt, choice)
) WITHOUT ROWID"""


def judgements(log: TrafficLog, judge: str) -> dict[Reply, float]:
    """The scores of the judge with this hash. Those of replies that have gone are deleted."""
    with log.writing(is_durable=False) as db:
        forget_judgements(db)
        rows = db.execute("SELECT receipt, choice, score FROM judgements WHERE judge = ?", (judge,))
        return {(receipt, choice): score for receipt, choice, score in rows}


def forget_judgements(db: sqlite3.Connection) -> None:
    """Deletes the scores of replies that have gone."""
    db.execute(_TABLE)
    db.execute("DELETE FROM judgements WHERE receipt NOT IN (SELECT receipt FROM calls)")


def add_judgements(log: TrafficLog, judge: str, scores: Mapping[Reply, float]) -> None:
    with log.writing(is_durable=True) as db:
        rows = ((judge, *reply, score) for reply, score in scores.items())
        db.executemany("INSERT OR IGNORE INTO judgements VALUES (?, ?, ?, ?)", rows)


def agreement(scores: Sequence[tuple[float, float]]) -> Json:
    """How often two raters agree on whether a reply is good, and Cohen's kappa if it has one."""
    if not scores:
        return {"count": 0, "share": None, "kappa": None}
    verdicts = [(is_liked(first), is_liked(second)) for first, second in scores]
    share = fmean(first == second for first, second in verdicts)
    one, other = map(fmean, zip(*verdicts, strict=True))
    chance = one * other + (1 - one) * (1 - other)
    kappa = (share - chance) / (1 - chance) if chance < 1 else None
    return {"count": len(scores), "share": share, "kappa": kappa}
