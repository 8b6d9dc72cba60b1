"""The calls and spans of a rollout's present attempt. Each runs inside a transaction."""

import json
import secrets
import time
from collections.abc import Mapping
from sqlite3 import Connection, Row
from typing import Any

from etude.schema.records import Call, Span
from etude.store.checks import to_finite
from etude.store.wire import to_text

_OF_ATTEMPT = "WHERE position = ? AND attempt = ?"


def reward_span(name: str, reward: float) -> Span:
    """A reward's span. The store fills in the rollout, the attempt and the index."""
    now = time.time()
    return Span("", 0, 0, "reward", name, {"reward": reward}, now, now, secrets.token_hex(8))


def add_call(db: Connection, row: Row, call: Call) -> None:
    db.execute(
        "INSERT INTO calls (position, attempt, number, auxiliary, record) "
        "VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        (*_attempt(row), call.index, call.auxiliary, to_text(call)),
    )


def add_span(db: Connection, row: Row, span: Span, step_reward: float | None = None) -> None:
    is_new = db.execute(
        "INSERT INTO spans (position, attempt, span_id, reward, record) "
        "VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        (*_attempt(row), span.span_id, step_reward, to_text(span)),
    ).rowcount
    if is_new and step_reward is not None:
        db.execute(
            "UPDATE calls SET step_reward = coalesce(step_reward, 0) + ? WHERE arrival = "
            f"(SELECT max(arrival) FROM calls {_OF_ATTEMPT} AND NOT auxiliary)",
            (step_reward, *_attempt(row)),
        )


def count_spans(db: Connection, row: Row) -> int:
    [(count,)] = db.execute(f"SELECT count(*) FROM spans {_OF_ATTEMPT}", _attempt(row))
    return int(count)


def step_reward_in(span: Span) -> float | None:
    if span.kind != "reward":
        return None
    return to_finite("a step reward", span.attributes.get("reward"))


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


def make_span(
    name: str,
    attributes: Mapping[str, Any],
    nanoseconds: tuple[int, int],
    span_id: str,
    parent_id: str | None,
    error: str | None = None,
) -> Span:
    """A traced span. The store fills in the rollout, the attempt and the index."""
    text = json.dumps({**attributes, **({"error": error} if error else {})}, default=repr)
    start, end = (time / 1e9 for time in nanoseconds)
    values = json.loads(text, parse_constant=str)
    return Span("", 0, 0, "span", name, values, start, end, span_id, parent_id)
