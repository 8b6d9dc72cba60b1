"""Reads what an agent or a judge returns."""

import math
from collections.abc import Mapping
from typing import SupportsFloat

from etude.schema.records import Status
from etude.store.types import Outcome


def read_reward(result: object, role: str, metrics: Mapping[str, float] | None = None) -> Outcome:
    """Only an agent's None stands for the sum of its step rewards."""
    own = {}
    if isinstance(result, Mapping):
        if "reward" not in result:
            hint = " A response needs a judge." * (role == "agent" and "response" in result)
            raise TypeError(f"the {role} returned a dict without 'reward': {result!r}.{hint}")
        own, result = _metrics(result, role), result["reward"]
    if isinstance(result, str) and role == "agent":
        raise TypeError(f"the agent returned {result!r}. Return a number, or add a judge.")
    reward = _number(result, role, "reward")
    is_missing = reward is None and (result is not None or role != "agent")
    error = f"the {role} returned {result} as its reward" if is_missing else None
    return Outcome(Status.SUCCEEDED, reward, {**(metrics or {}), **own}, error)


def read_response(result: object) -> tuple[object, dict[str, float]]:
    """What the judge is to score, and the agent's metrics."""
    if isinstance(result, Mapping) and "response" in result:
        if "reward" in result:
            raise TypeError("the agent returned a reward, but has a judge. Remove one of them")
        return result["response"], _metrics(result, "agent")
    return result, {}


def _metrics(result: Mapping[object, object], role: str) -> dict[str, float]:
    if not isinstance(nested := result.get("metrics") or {}, Mapping):
        raise TypeError(f"the {role}'s metrics must be a dict of numbers, not {nested!r}")
    beside = {k: v for k, v in result.items() if k not in ("reward", "response", "metrics")}
    numbers = {str(k): _number(v, role, k) for k, v in {**beside, **nested}.items()}
    if "reward" in numbers:
        raise TypeError(f"the {role} has a metric named 'reward'. Rename it")
    return {name: value for name, value in numbers.items() if value is not None}


def _number(value: object, role: str, name: object) -> float | None:
    """NaN and infinity mean no value."""
    if value is None:
        return None
    if not isinstance(value, SupportsFloat):
        raise TypeError(f"the {role}'s {name} must be a number or None, not {value!r}")
    return float(value) if math.isfinite(value) else None
