"""A canary's files in the history, which all the project's servers share."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from etude.history.events import GateEvent
from etude.history.folder import History
from etude.schema.canary import Assignment, Sign
from etude.schema.files import write_json
from etude.schema.records import Json

_FOLDER = "canaries"
_TABLE = """
    CREATE TABLE IF NOT EXISTS signs (
        unit TEXT, share REAL, kind TEXT, tokens INTEGER, UNIQUE (unit, share, kind)
    )"""


def share_of(start: GateEvent, events: list[GateEvent]) -> float:
    steps = (e for e in events if e.kind == "canary_grew" and e.key == start.key)
    return float(max(event.detail["share"] for event in (start, *steps)))


class CanaryRecord:
    """What servers have seen of one canary, and the evidence at the last look. It has no text."""

    def __init__(self, history: History, key: str) -> None:
        self._history, self._key, self._status = history, key, f"{_FOLDER}/{key}.json"
        self._signs = history.folder / _FOLDER / f"{key}.db"

    @property
    def status(self) -> Json:
        """`evidence`, and its `trail` over time. It is empty before the first look."""
        return self._history.read(self._status)

    def note_status(self, evidence: Json, trail: list[Json]) -> None:
        if (status := {"evidence": evidence, "trail": trail}) != self.status:
            write_json(self._history.folder / self._status, status)

    def add_signs(self, signs: Iterable[Sign]) -> None:
        own = (sign for sign in signs if sign.assignment.canary == self._key)
        if rows := [(s.assignment.unit, s.assignment.share, s.kind, s.tokens) for s in own]:
            with self._opened() as db:
                db.executemany("INSERT OR IGNORE INTO signs VALUES (?, ?, ?, ?)", rows)

    def signs(self) -> list[Sign]:
        """In the order that they came."""
        if not self._signs.exists():
            return []
        with self._opened() as db:
            rows = db.execute("SELECT * FROM signs ORDER BY rowid").fetchall()
        return [Sign(Assignment(self._key, unit, share), *seen) for unit, share, *seen in rows]

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        self._signs.parent.mkdir(exist_ok=True)
        with closing(sqlite3.connect(self._signs, timeout=60)) as db, db:
            db.execute(_TABLE)
            yield db


def discard_signs(history: History, but: str | None) -> None:
    """Deletes those of the canaries that have ended."""
    for file in (history.folder / _FOLDER).glob("*.db"):
        if file.stem != but:
            file.unlink(missing_ok=True)
