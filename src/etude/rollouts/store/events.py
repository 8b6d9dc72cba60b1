"""The calls and spans of a rollout's present attempt. Each runs inside a transaction."""

import json
import math
import secrets
import time
from sqlite3 import Connection, Row

from etude.schema.errors import InputError
from etude.schema.records import Call, Span

_OF_ATTEMPT = "WHERE position = ? AND attempt = ?"


def reward_span(name: str, reward: float) -> Span:
    """The store fills in the rollout, the attempt and the index."""
    now = time.time()
    return Span("", 0, 0, "reward", name, {"reward": reward}, now, now, secrets.token_hex(8))


def add_call(db: Connection, row: Row, call: Call) -> None:
    db.execute(
        "INSERT OR IGNORE INTO calls (position, attempt, number, auxiliary, record) "
        "VALUES (?, ?, ?, ?, ?)",
        (*_attempt(row), call.index, call.auxiliary, json.dumps(vars(call))),
    )


def add_span(db: Connection, row: Row, span: Span, step_reward: float | None = None) -> None:
    is_new = db.execute(
        "INSERT OR IGNORE INTO spans (position, attempt, span_id, reward, record) "
        "VALUES (?, ?, ?, ?, ?)",
        (*_attempt(row), span.span_id, step_reward, json.dumps(vars(span))),
    ).rowcount
    if is_new and step_reward is not None:
        db.execute(
            "UPDATE calls SET step_reward = coalesce(step_reward, 0) + ? WHERE arrival = "
            f"(SELECT max(arrival) FROM calls {_OF_ATTEMPT} AND NOT auxiliary)",
            (step_reward, *_attempt(row)),
        )


def step_reward_in(span: Span) -> float | None:
    if span.kind != "reward":
        return None
    reward = span.attributes.get("reward")
    if not isinstance(reward, int | float) or not math.isfinite(reward):
        raise InputError(f"a step reward must be a finite number, not {reward!r:.60}.")
    return float(reward)


def step_rewards(db: Connection, row: Row) -> list[float]:
    query = f"SELECT reward FROM spans {_OF_ATTEMPT} AND reward IS NOT NULL ORDER BY arrival"
    return [reward for (reward,) in db.execute(query, _attempt(row))]


def calls(db: Connection, row: Row) -> list[Call]:
    query = f"SELECT record, step_reward FROM calls {_OF_ATTEMPT} ORDER BY number"
    return [
        Call(**json.loads(record) | {"step_reward": step_reward})
        for record, step_reward in db.execute(query, _attempt(row))
    ]


def spans(db: Connection, row: Row) -> list[Span]:
    query = f"SELECT record FROM spans {_OF_ATTEMPT} ORDER BY arrival"
    owner = {"rollout_id": row["rollout_id"], "attempt": row["attempt"]}
    return [
        Span(**json.loads(record) | owner | {"index": index})
        for index, (record,) in enumerate(db.execute(query, _attempt(row)))
    ]


def _attempt(row: Row) -> tuple[int, int]:
    return row["position"], row["attempt"]
