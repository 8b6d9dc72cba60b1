"""The durable record of rollouts in progress: a queue with leases, in SQLite."""

import hashlib
import json
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from etude.schema.files import FORMAT_VERSION, check_format
from etude.schema.records import Call, Rollout, Span, Status

_TABLES = """
CREATE TABLE IF NOT EXISTS rollouts (
    position INTEGER PRIMARY KEY,
    rollout_id TEXT NOT NULL UNIQUE,
    status TEXT NOT NULL,
    attempt INTEGER NOT NULL DEFAULT 0,
    failures INTEGER NOT NULL DEFAULT 0,
    key_hash TEXT,
    calls_begun INTEGER NOT NULL DEFAULT 0,
    record TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS rollouts_by_status ON rollouts (status, position);
CREATE TABLE IF NOT EXISTS events (
    kind TEXT NOT NULL,
    rollout_id TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    number INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (kind, rollout_id, attempt, number)
);
"""
_PAGE = 256


class StaleAttempt(Exception):
    """The attempt has ended or been replaced, or the key is not its own."""


@dataclass(frozen=True)
class Lease:
    """The right to record for one attempt, until it ends."""

    rollout_id: str
    attempt: int
    key: str = field(repr=False)


@dataclass(frozen=True)
class Outcome:
    status: Status
    reward: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None


class Store:
    """Each change is one transaction, so a kill leaves every rollout finished or not at all."""

    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._db = sqlite3.connect(path, check_same_thread=False)
        check_format(path, self._db.execute("PRAGMA user_version").fetchone()[0])
        self._db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            f"PRAGMA user_version = {FORMAT_VERSION}; {_TABLES}"
        )

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def enqueue(self, rollouts: Iterable[Rollout]) -> None:
        """Adds those that the store has not seen."""
        with self._transaction() as db:
            db.executemany(
                "INSERT OR IGNORE INTO rollouts (rollout_id, status, record) VALUES (?, ?, ?)",
                ((rollout.rollout_id, Status.QUEUED, _dump(rollout)) for rollout in rollouts),
            )

    def dequeue(self) -> tuple[Rollout, Lease] | None:
        """Begins an attempt at the oldest queued rollout."""
        with self._transaction() as db:
            row = db.execute(
                "SELECT record, status, attempt + 1 FROM rollouts WHERE status = ? "
                "ORDER BY position LIMIT 1",
                (Status.QUEUED,),
            ).fetchone()
            if row is None:
                return None
            rollout = replace(_load_rollout(*row), status=Status.RUNNING, started_at=time.time())
            lease = Lease(rollout.rollout_id, rollout.attempts, secrets.token_urlsafe(24))
            db.execute(
                "UPDATE rollouts SET status = ?, attempt = ?, key_hash = ?, calls_begun = 0, "
                "record = ? WHERE rollout_id = ?",
                (Status.RUNNING, lease.attempt, _hash(lease), _dump(rollout), lease.rollout_id),
            )
        return rollout, lease

    def begin_call(self, lease: Lease) -> tuple[Rollout, int]:
        """The lease's rollout, and the index of its next call."""
        with self._transaction() as db:
            rollout = self._leased(lease)
            [(index,)] = db.execute(
                "UPDATE rollouts SET calls_begun = calls_begun + 1 WHERE rollout_id = ? "
                "RETURNING calls_begun - 1",
                (lease.rollout_id,),
            )
        return rollout, index

    def record(self, lease: Lease, event: Call | Span) -> None:
        kind = type(event).__name__
        with self._transaction() as db:
            self._leased(lease)
            db.execute(
                "INSERT INTO events VALUES (?, ?, ?, ?, ?)",
                (kind, lease.rollout_id, lease.attempt, event.index, _dump(event)),
            )

    def finish(self, lease: Lease, outcome: Outcome, max_attempts: int) -> Rollout:
        """Ends the attempt. After an infrastructure failure the rollout is queued again."""
        if not outcome.status.is_final:
            raise ValueError(f"an attempt cannot end as {outcome.status}")
        with self._transaction() as db:
            rollout = replace(self._leased(lease), ended_at=time.time(), **vars(outcome))
            [(failures,)] = db.execute(
                "SELECT failures + ? FROM rollouts WHERE rollout_id = ?",
                (outcome.status.is_retried, lease.rollout_id),
            )
            if outcome.status.is_retried and failures < max_attempts:
                rollout = replace(rollout, status=Status.QUEUED)
            db.execute(
                "UPDATE rollouts SET status = ?, failures = ?, record = ? WHERE rollout_id = ?",
                (rollout.status, failures, _dump(rollout), lease.rollout_id),
            )
        return rollout

    def release_running(self) -> None:
        """Takes back every lease. An interruption uses up none of a rollout's retries."""
        with self._transaction() as db:
            db.execute(
                "UPDATE rollouts SET status = ? WHERE status = ?", (Status.QUEUED, Status.RUNNING)
            )

    def requeue(self, rollout_ids: Iterable[str]) -> None:
        """Gives these rollouts a fresh set of retries."""
        with self._transaction() as db:
            db.executemany(
                "UPDATE rollouts SET status = ?, failures = 0 WHERE rollout_id = ?",
                ((Status.QUEUED, rollout_id) for rollout_id in rollout_ids),
            )

    def rollouts(self) -> Iterator[Rollout]:
        query = "SELECT record, status, attempt FROM rollouts ORDER BY position"
        return (_load_rollout(*row) for row in self._stream(query))

    def calls(self) -> Iterator[Call]:
        return (Call(**fields) for fields in self._last_attempts(Call))

    def spans(self) -> Iterator[Span]:
        return (Span(**fields) for fields in self._last_attempts(Span))

    def _last_attempts(self, kind: type) -> Iterator[dict[str, Any]]:
        query = (
            "SELECT events.record FROM rollouts CROSS JOIN events USING (rollout_id, attempt) "
            "WHERE kind = ? ORDER BY position, number"
        )
        return (json.loads(record) for (record,) in self._stream(query, kind.__name__))

    def _stream(self, query: str, *arguments: object) -> Iterator[Any]:
        with self._lock:
            cursor = self._db.execute(query, arguments)
        while True:
            with self._lock:
                rows = cursor.fetchmany(_PAGE)
            if not rows:
                return
            yield from rows

    def _leased(self, lease: Lease) -> Rollout:
        row = self._db.execute(
            "SELECT record, status, attempt FROM rollouts "
            "WHERE rollout_id = ? AND attempt = ? AND key_hash = ? AND status = ?",
            (lease.rollout_id, lease.attempt, _hash(lease), Status.RUNNING),
        ).fetchone()
        if row is None:
            raise StaleAttempt(f"attempt {lease.attempt} of {lease.rollout_id} is not running")
        return _load_rollout(*row)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield self._db


def _dump(record: Rollout | Call | Span) -> str:
    return json.dumps(vars(record))


def _load_rollout(record: str, status: str, attempt: int) -> Rollout:
    return Rollout(**json.loads(record) | {"status": Status(status), "attempts": attempt})


def _hash(lease: Lease) -> str:
    return hashlib.sha256(lease.key.encode()).hexdigest()
