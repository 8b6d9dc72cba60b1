"""A rollout's row, and the changes of status that it allows. Each runs inside a transaction."""

import hashlib
import json
import time
from dataclasses import replace
from functools import lru_cache
from sqlite3 import Connection, Row

from etude.rollouts.store.types import Lease, Outcome, Rules, StaleAttempt
from etude.schema.errors import InputError, suggest
from etude.schema.records import Rollout, Status


def find(db: Connection, queue: str, rollout_id: str) -> Row:
    if row := _row(db, queue, rollout_id):
        return row
    queues = [name for (name,) in db.execute("SELECT name FROM queues LIMIT 50")]
    mend = "" if queue in queues else f" There is no such queue. {suggest(queue, queues)}"
    raise InputError(f"the queue '{queue}' has no rollout '{rollout_id}'.{mend}")


def running(db: Connection, lease: Lease, *, or_scored: bool = False) -> Row | None:
    row = _row(db, lease.queue, lease.rollout_id)
    if row is None or (row["attempt"], row["key_hash"]) != (lease.attempt, key_hash(lease.key)):
        return None
    return row if or_scored or row["status"] == Status.RUNNING else None


def leased(db: Connection, lease: Lease, *, or_scored: bool = False) -> Row:
    if row := running(db, lease, or_scored=or_scored):
        return row
    raise StaleAttempt(f"attempt {lease.attempt} of {lease.rollout_id} is not running.")


def _row(db: Connection, queue: str, rollout_id: str) -> Row | None:
    query = "SELECT * FROM rollouts WHERE queue = ? AND rollout_id = ?"
    row: Row | None = db.execute(query, (queue, rollout_id)).fetchone()
    return row


def key_hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def to_rollout(db: Connection, row: Row) -> Rollout:
    [(request,)] = db.execute("SELECT record FROM requests WHERE position = ?", (row["position"],))
    state = {"status": Status(row["status"]), "attempts": row["attempt"]}
    result = json.loads(row["result"]) | {"started_at": row["started_at"]}
    return Rollout(**json.loads(request) | result | state)


def rules_of(db: Connection, queue: str) -> Rules:
    [(text,)] = db.execute("SELECT rules FROM queues WHERE name = ?", (queue,))
    return _parse_rules(text)


@lru_cache(64)
def _parse_rules(text: str) -> Rules:
    rules = Rules(**json.loads(text))
    return replace(rules, auxiliary_models=tuple(rules.auxiliary_models))


def change(db: Connection, row: Row, **columns: object) -> Row:
    assignments = ", ".join(f"{name} = ?" for name in columns)
    rows: list[Row] = db.execute(
        f"UPDATE rollouts SET {assignments} WHERE position = ? RETURNING *",
        (*columns.values(), row["position"]),
    ).fetchall()
    return rows[0]


def start(db: Connection, row: Row, key: str) -> Row:
    rules, now = rules_of(db, row["queue"]), time.time()
    return change(
        db,
        row,
        status=Status.RUNNING,
        attempt=row["attempt"] + 1,
        key_hash=key_hash(key),
        started_at=now,
        # A runner ends its attempt at the timeout. This is for one that does not.
        deadline=now + rules.timeout_seconds + rules.unresponsive_seconds,
        expires_at=now + rules.unresponsive_seconds,
        calls_begun=0,
        faults="{}",
    )


def renew(db: Connection, row: Row) -> None:
    silence = rules_of(db, row["queue"]).unresponsive_seconds
    change(db, row, expires_at=min(time.time() + silence, row["deadline"]))


def end(db: Connection, row: Row, outcome: Outcome) -> Row:
    """Ends the attempt, and the rollout too unless it is to be retried."""
    status, failures = outcome.status, row["failures"] + outcome.status.is_retried
    if status.is_retried and failures < rules_of(db, row["queue"]).max_attempts:
        status = Status.QUEUED
    else:
        db.execute(
            "INSERT INTO endings (queue, position) VALUES (?, ?)", (row["queue"], row["position"])
        )
    # A scored attempt keeps its key, for a call that the agent broke off as it ended.
    is_scored = outcome.reward is not None
    result = json.dumps(vars(outcome) | {"ended_at": time.time()})
    key = row["key_hash"] if is_scored else None
    return change(db, row, status=status, failures=failures, result=result, key_hash=key)


def put_back(db: Connection, row: Row, *, afresh: bool = False) -> None:
    db.execute("DELETE FROM endings WHERE position = ?", (row["position"],))
    change(db, row, status=Status.QUEUED, key_hash=None, failures=0 if afresh else row["failures"])


def end_expired(db: Connection) -> None:
    query = "SELECT * FROM rollouts WHERE status = 'running' AND expires_at < ?"
    for row in db.execute(query, (time.time(),)).fetchall():
        rules = rules_of(db, row["queue"])
        silence = f"{rules.unresponsive_seconds:g} s (runners.unresponsive_seconds)"
        unresponsive = Outcome(Status.UNRESPONSIVE, error=f"its runner was silent for {silence}")
        end(db, row, timed_out(rules) if row["expires_at"] >= row["deadline"] else unresponsive)


def timed_out(rules: Rules) -> Outcome:
    limit = f"{rules.timeout_seconds:g} s (runners.timeout_seconds)"
    return Outcome(Status.TIMED_OUT, error=f"no result within {limit}")


def settle(outcome: Outcome, faults: list[Outcome], steps: list[float], rules: Rules) -> Outcome:
    """What an attempt comes to, given what the runner, the gateway and the agent reported."""
    # An agent may cope with a full context, but its reward says nothing if a model was down.
    if broken := [fault for fault in faults if fault.status is Status.ERRORED]:
        return broken[0]
    if faults and outcome.status is Status.ERRORED:
        outcome = faults[0]
    if outcome.status.is_policy_failure:
        return replace(outcome, reward=rules.failure_reward)
    if outcome.status is not Status.SUCCEEDED:
        return replace(outcome, reward=None)
    if outcome.reward is None and outcome.error is None and steps:
        return replace(outcome, reward=sum(steps))
    return outcome
