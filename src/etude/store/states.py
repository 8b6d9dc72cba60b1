"""A rollout's row, and the changes of status that it allows. Each runs inside a transaction."""

import hashlib
import json
import math
import time
from dataclasses import replace
from functools import lru_cache
from sqlite3 import Connection, Row

from etude.schema.errors import NotFound, suggest
from etude.schema.records import Json, Rollout, Status
from etude.store.types import RUNNER_FAULT, Lease, Outcome, Rules, StaleAttempt


def find(db: Connection, queue: str, rollout_id: str) -> Row:
    if row := _row(db, queue, rollout_id):
        return row
    queues = [name for (name,) in db.execute("SELECT name FROM queues LIMIT 50")]
    hint = "" if queue in queues else f" There is no such queue. {suggest(queue, queues)}"
    raise NotFound(f"the queue '{queue}' has no rollout '{rollout_id}'.{hint}")


def running(db: Connection, lease: Lease, *, or_scored: bool = False) -> Row | None:
    row = _row(db, lease.queue, lease.rollout_id)
    if row is None or (row["attempt"], row["key_hash"]) != (lease.attempt, key_hash(lease.key)):
        return None
    return row if or_scored or row["status"] == Status.RUNNING else None


def leased(db: Connection, lease: Lease, *, or_scored: bool = False) -> Row:
    if row := running(db, lease, or_scored=or_scored):
        return row
    raise StaleAttempt(f"attempt {lease.attempt} of {lease.rollout_id} is not running.")


def finished(db: Connection, lease: Lease, receipt: str) -> Row | None:
    row = _row(db, lease.queue, lease.rollout_id)
    return row if row and (row["attempt"], row["receipt"]) == (lease.attempt, receipt) else None


def _row(db: Connection, queue: str, rollout_id: str) -> Row | None:
    query = "SELECT * FROM rollouts WHERE queue = ? AND rollout_id = ?"
    row: Row | None = db.execute(query, (queue, rollout_id)).fetchone()
    return row


def key_hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def to_rollout(db: Connection, row: Row) -> Rollout:
    [(request,)] = db.execute("SELECT record FROM requests WHERE position = ?", (row["position"],))
    # Whatever result a rollout had when it was added is not this queue's.
    blank: Json = {"reward": None, "error": None, "metrics": {}, "ended_at": None}
    state = {"status": Status(row["status"]), "attempts": row["attempt"]}
    result = blank | json.loads(row["result"]) | {"started_at": row["started_at"]}
    return Rollout(**json.loads(request) | result | state)


def rules_of(db: Connection, queue: str) -> Rules:
    [(text,)] = db.execute("SELECT rules FROM queues WHERE name = ?", (queue,))
    return _parse_rules(text)


@lru_cache(64)
def _parse_rules(text: str) -> Rules:
    rules = Rules(**json.loads(text))
    return replace(rules, auxiliary_models=tuple(rules.auxiliary_models))


def change(db: Connection, row: Row, **columns: object) -> None:
    query = f"UPDATE rollouts SET {' = ?, '.join(columns)} = ? WHERE position = ?"
    db.execute(query, (*columns.values(), row["position"]))


def _changed(db: Connection, row: Row, **columns: object) -> Row:
    change(db, row, **columns)
    return find(db, row["queue"], row["rollout_id"])


def start(db: Connection, row: Row, key: str) -> Row:
    rules, now = rules_of(db, row["queue"]), time.time()
    return _changed(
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
        result="{}",
        receipt=None,
    )


def renew(db: Connection, row: Row) -> None:
    silence = rules_of(db, row["queue"]).unresponsive_seconds
    change(db, row, expires_at=min(time.time() + silence, row["deadline"]))


def end(db: Connection, row: Row, outcome: Outcome, receipt: str | None = None) -> Row:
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
    return _changed(
        db, row, status=status, failures=failures, result=result, key_hash=key, receipt=receipt
    )


def requeue(db: Connection, row: Row, *, reset_failures: bool = False) -> None:
    db.execute("DELETE FROM endings WHERE position = ?", (row["position"],))
    failures = 0 if reset_failures else row["failures"]
    change(db, row, status=Status.QUEUED, key_hash=None, failures=failures, result="{}")


def end_expired(db: Connection) -> bool:
    """Ends the overdue attempts, and says whether there were any."""
    query = "SELECT * FROM rollouts WHERE status = 'running' AND expires_at < ?"
    rows = db.execute(query, (time.time(),)).fetchall()
    for row in rows:
        rules = rules_of(db, row["queue"])
        silence = f"{rules.unresponsive_seconds:g} s (runners.unresponsive_seconds)"
        unresponsive = Outcome(Status.UNRESPONSIVE, error=f"its runner was silent for {silence}")
        end(db, row, timed_out(rules) if row["expires_at"] >= row["deadline"] else unresponsive)
    return bool(rows)


def timed_out(rules: Rules) -> Outcome:
    limit = f"{rules.timeout_seconds:g} s (runners.timeout_seconds)"
    return Outcome(Status.TIMED_OUT, error=f"no result within {limit}")


def has_model_failed(row: Row) -> bool:
    faults = json.loads(row["faults"]).items()
    statuses = [status for request, (status, _) in faults if request != RUNNER_FAULT]
    return row["status"] == Status.ERRORED and Status.ERRORED in statuses


def final_outcome(
    outcome: Outcome, faults: list[Outcome], steps: list[float], rules: Rules
) -> Outcome:
    """What an attempt comes to, given what the runner, the gateway and the agent reported."""
    # An agent may cope with a full context, but its reward says nothing if a model was down.
    if broken := [fault for fault in faults if fault.status is Status.ERRORED]:
        return broken[0]
    if outcome.status is Status.ERRORED:
        outcome = next((fault for fault in faults if fault.status.is_policy_failure), outcome)
    # Nor if it gave up waiting for one. An error of its own is the better explanation.
    if not outcome.status.is_retried:
        outcome = next((fault for fault in faults if fault.status is Status.TIMED_OUT), outcome)
    if outcome.status.is_policy_failure:
        return replace(outcome, reward=rules.failure_reward)
    if outcome.status is not Status.SUCCEEDED:
        return replace(outcome, reward=None)
    if outcome.reward is None and outcome.error is None and steps:
        if not math.isfinite(total := sum(steps)):
            return replace(outcome, error=f"the step rewards add up to {total}")
        return replace(outcome, reward=total)
    return outcome
