"""A rollout's row, with its changes of status, calls and spans. Each runs inside a transaction."""

import hashlib
import json
import math
import time
from dataclasses import dataclass, replace
from functools import lru_cache
from sqlite3 import Connection, Row
from typing import Any

from etude.schema.errors import NotFound, suggest
from etude.schema.records import Call, Json, Rollout, Span, Status
from etude.schema.transcripts import Transcript
from etude.store.types import RUNNER_FAULT, Lease, Outcome, Rules, StaleAttempt, reward_span
from etude.store.wire import to_text

_OF_ATTEMPT = "WHERE position = ? AND attempt = ?"


@dataclass(slots=True)
class RolloutRow:
    """A row of `rollouts` as it was read. Its calls and spans are those of its present attempt."""

    db: Connection
    columns: Row

    def __getitem__(self, column: str) -> Any:
        return self.columns[column]

    def rollout(self) -> Rollout:
        query = "SELECT record FROM requests WHERE position = ?"
        [(request,)] = self.db.execute(query, (self["position"],))
        # Whatever result a rollout had when it was added is not this queue's.
        blank: Json = {"reward": None, "error": None, "metrics": {}, "ended_at": None}
        state = {"status": Status(self["status"]), "attempts": self["attempt"]}
        result = blank | json.loads(self["result"]) | {"started_at": self["started_at"]}
        return Rollout(**json.loads(request) | result | state)

    def transcript(self) -> Transcript:
        query = f"SELECT record, step_reward FROM calls {_OF_ATTEMPT} ORDER BY number"
        found = self.db.execute(query, self._attempt())
        calls = [Call(**json.loads(record) | {"step_reward": reward}) for record, reward in found]
        query = f"SELECT record FROM spans {_OF_ATTEMPT} ORDER BY arrival"
        records = (json.loads(record) for (record,) in self.db.execute(query, self._attempt()))
        owner = {"rollout_id": self["rollout_id"], "attempt": self["attempt"]}
        spans = [Span(**record | owner | {"index": index}) for index, record in enumerate(records)]
        return Transcript(self.rollout(), calls, spans)

    def rules(self) -> Rules:
        [(text,)] = self.db.execute("SELECT rules FROM queues WHERE name = ?", (self["queue"],))
        return _parse_rules(text)

    def has_model_failed(self) -> bool:
        faults = json.loads(self["faults"]).items()
        statuses = [status for request, (status, _) in faults if request != RUNNER_FAULT]
        return self["status"] == Status.ERRORED and Status.ERRORED in statuses

    def change(self, **columns: object) -> None:
        query = f"UPDATE rollouts SET {' = ?, '.join(columns)} = ? WHERE position = ?"
        self.db.execute(query, (*columns.values(), self["position"]))

    def start(self, key: str) -> "RolloutRow":
        """Begins the next attempt, and returns the row as it then is."""
        rules, now = self.rules(), time.time()
        self.change(
            status=Status.RUNNING,
            attempt=self["attempt"] + 1,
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
        return find(self.db, self["queue"], self["rollout_id"])

    def renew(self) -> None:
        silence = self.rules().unresponsive_seconds
        self.change(expires_at=min(time.time() + silence, self["deadline"]))

    def finish(self, reported: Outcome, receipt: str) -> None:
        """Ends the attempt as its runner reports, given its faults and its step rewards."""
        noted = json.loads(self["faults"]).values()
        faults = [Outcome(Status(status), error=error) for status, error in noted]
        query = f"SELECT reward FROM spans {_OF_ATTEMPT} AND reward IS NOT NULL ORDER BY arrival"
        steps = [reward for (reward,) in self.db.execute(query, self._attempt())]
        outcome = _final_outcome(reported, faults, steps, self.rules())
        if outcome.reward is not None:
            self.add_span(reward_span("final", outcome.reward))
        self.end(outcome, receipt)

    def end(self, outcome: Outcome, receipt: str | None = None) -> None:
        """Ends the attempt, and the rollout too unless it is to be retried."""
        status, failures = outcome.status, self["failures"] + outcome.status.is_retried
        if status.is_retried and failures < self.rules().max_attempts:
            status = Status.QUEUED
        else:
            query = "INSERT INTO endings (queue, position) VALUES (?, ?)"
            self.db.execute(query, (self["queue"], self["position"]))
        # A scored attempt keeps its key, for a call that the agent broke off as it ended.
        key = None if outcome.reward is None else self["key_hash"]
        result = json.dumps(vars(outcome) | {"ended_at": time.time()})
        self.change(status=status, failures=failures, result=result, key_hash=key, receipt=receipt)

    def requeue(self, *, reset_failures: bool = False) -> None:
        self.db.execute("DELETE FROM endings WHERE position = ?", (self["position"],))
        failures = 0 if reset_failures else self["failures"]
        self.change(status=Status.QUEUED, key_hash=None, failures=failures, result="{}")

    def add_call(self, call: Call) -> None:
        self.db.execute(
            "INSERT INTO calls (position, attempt, number, auxiliary, record) "
            "VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            (*self._attempt(), call.index, call.auxiliary, to_text(call)),
        )

    def add_span(self, span: Span, step_reward: float | None = None) -> None:
        is_new = self.db.execute(
            "INSERT INTO spans (position, attempt, span_id, reward, record) "
            "VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            (*self._attempt(), span.span_id, step_reward, to_text(span)),
        ).rowcount
        if is_new and step_reward is not None:
            self.db.execute(
                "UPDATE calls SET step_reward = coalesce(step_reward, 0) + ? WHERE arrival = "
                f"(SELECT max(arrival) FROM calls {_OF_ATTEMPT} AND NOT auxiliary)",
                (step_reward, *self._attempt()),
            )

    def count_spans(self) -> int:
        [(count,)] = self.db.execute(f"SELECT count(*) FROM spans {_OF_ATTEMPT}", self._attempt())
        return int(count)

    def _attempt(self) -> tuple[int, int]:
        return self["position"], self["attempt"]


def select(db: Connection, condition: str, *values: object) -> list[RolloutRow]:
    found = db.execute(f"SELECT * FROM rollouts WHERE {condition}", values)
    return [RolloutRow(db, columns) for columns in found]


def lookup(db: Connection, queue: str, rollout_id: str) -> RolloutRow | None:
    return next(iter(select(db, "queue = ? AND rollout_id = ?", queue, rollout_id)), None)


def find(db: Connection, queue: str, rollout_id: str) -> RolloutRow:
    if row := lookup(db, queue, rollout_id):
        return row
    queues = [name for (name,) in db.execute("SELECT name FROM queues LIMIT 50")]
    hint = "" if queue in queues else f" There is no such queue. {suggest(queue, queues)}"
    raise NotFound(f"the queue '{queue}' has no rollout '{rollout_id}'.{hint}")


def running(db: Connection, lease: Lease, *, or_scored: bool = False) -> RolloutRow | None:
    row = lookup(db, lease.queue, lease.rollout_id)
    if row is None or (row["attempt"], row["key_hash"]) != (lease.attempt, key_hash(lease.key)):
        return None
    return row if or_scored or row["status"] == Status.RUNNING else None


def leased(db: Connection, lease: Lease, *, or_scored: bool = False) -> RolloutRow:
    if row := running(db, lease, or_scored=or_scored):
        return row
    raise StaleAttempt(f"attempt {lease.attempt} of {lease.rollout_id} is not running.")


def key_hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


@lru_cache(64)
def _parse_rules(text: str) -> Rules:
    rules = Rules(**json.loads(text))
    return replace(rules, auxiliary_models=tuple(rules.auxiliary_models))


def end_expired(db: Connection) -> bool:
    """Ends the overdue attempts, and says whether there were any."""
    rows = select(db, "status = 'running' AND expires_at < ?", time.time())
    for row in rows:
        rules = row.rules()
        silence = f"{rules.unresponsive_seconds:g} s (runners.unresponsive_seconds)"
        unresponsive = Outcome(Status.UNRESPONSIVE, error=f"its runner was silent for {silence}")
        row.end(timed_out(rules) if row["expires_at"] >= row["deadline"] else unresponsive)
    return bool(rows)


def timed_out(rules: Rules) -> Outcome:
    limit = f"{rules.timeout_seconds:g} s (runners.timeout_seconds)"
    return Outcome(Status.TIMED_OUT, error=f"no result within {limit}")


def _final_outcome(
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
