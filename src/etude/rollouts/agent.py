"""What an agent is: a function that is given a task and a model's address, and returns a reward."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat, TypeVar

from etude.schema.errors import InputError, suggest

Agent = Callable[..., Any]
AgentT = TypeVar("AgentT", bound=Agent)

_OFFERED = ("task", "llm")


@dataclass(frozen=True)
class LLM:
    """An OpenAI-compatible endpoint that answers one attempt at one rollout, and records it."""

    base_url: str
    model: str
    api_key: str = field(repr=False)


def rollout(agent: AgentT) -> AgentT:
    """Marks a function, sync or async, as an agent, and checks its parameters.

    It is passed those of `task` (a dict) and `llm` (an `LLM`) that it names. It returns a reward,
    or a dict of "reward" and other metrics, or None when it cannot tell.
    """
    wanted_arguments(agent)
    return agent


def wanted_arguments(agent: Agent) -> list[str]:
    wanted = []
    name = getattr(agent, "__name__", repr(agent))
    for parameter in inspect.signature(agent).parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise InputError(f"the agent {name} is passed arguments by name. Remove its `/`.")
        if parameter.name in _OFFERED:
            wanted.append(parameter.name)
        elif parameter.default is parameter.empty and not is_variadic:
            raise InputError(
                f"the agent {name} has a parameter '{parameter.name}' that Etude cannot fill. "
                f"{suggest(parameter.name, _OFFERED)}"
            )
    return wanted


def read_result(result: object) -> tuple[float | None, dict[str, float]]:
    """The reward and metrics in an agent's result. NaN and infinity mean no value."""
    if not isinstance(result, Mapping):
        return _number("reward", result), {}
    if "reward" not in result:
        raise TypeError(f"the agent returned a dict without 'reward': {result!r:.80}")
    numbers = {str(name): _number(name, value) for name, value in result.items()}
    reward = numbers.pop("reward")
    return reward, {name: value for name, value in numbers.items() if value is not None}


def _number(name: object, value: object) -> float | None:
    if value is None:
        return None
    if not isinstance(value, SupportsFloat):
        raise TypeError(f"the agent's {name} must be a number or None, not {value!r:.80}")
    return float(value) if math.isfinite(value) else None
