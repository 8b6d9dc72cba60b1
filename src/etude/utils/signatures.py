"""Which arguments the user's functions want. One that cannot be called is refused up front."""

import inspect
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from etude.config.references import ARGUMENTS
from etude.schema.errors import InvalidCode, UnknownName, suggest

Agent = TypeVar("Agent", bound=Callable[..., Any])

_RESOURCE_TYPE = re.compile(r"\b(LLM|PromptTemplate)\b")


def rollout(agent: Agent) -> Agent:
    """Marks a function, sync or async, as an agent, and checks its parameters.

    It is passed those that it names of `task`, `llm`, `rollout` and `resources`, and any resource
    or auxiliary model that it names with the annotation `PromptTemplate` or `LLM`. It returns a
    reward, a dict of "reward" and other metrics, or a response for a judge.
    """
    wanted_arguments(agent, "agent")
    return agent


def wanted_arguments(
    function: Callable[..., Any], role: str, resources: Collection[str] | None = None
) -> list[str]:
    """The arguments to pass. Until `resources` are known, an annotation vouches for a name."""
    who = f"the {role} {getattr(function, '__name__', type(function).__name__)}()"
    if not callable(function) or isinstance(function, type):
        raise InvalidCode(f"the {role} is {function!r:.60}, which is not a function.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidCode(f"{who} yields, but must return its result. Use `return`.")
    offered = [*ARGUMENTS[role], *(resources or ())]
    wanted = []
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise InvalidCode(f"{who} has no named parameters. Wrap it in a function.") from None
    for parameter in parameters:
        name = parameter.name
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_vouched = resources is None and _RESOURCE_TYPE.search(str(parameter.annotation))
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise InvalidCode(f"{who} is passed arguments by name. Remove its `/`.")
        if name in offered and not is_variadic:
            wanted.append(name)
        elif (role, name) == ("judge", "llm"):
            raise InvalidCode(f"{who} cannot use `llm`, which is trained. Use an auxiliary model.")
        elif parameter.default is parameter.empty and not (is_variadic or is_vouched):
            raise UnknownName(
                f"{who} has a parameter '{name}' that Etude cannot fill. {suggest(name, offered)}"
                + _other_hint(role, name, resources)
            )
    return wanted


def _other_hint(role: str, name: str, resources: Collection[str] | None) -> str:
    if name == "self" and role != "algorithm":
        return " A method needs no decorator: pass its class, and name it training_rollout."
    if role == "hook":
        return ""
    if resources is None:
        return " If it is a resource, annotate it as etude.PromptTemplate or etude.LLM."
    return " If it is a resource, add it to `resources` or `auxiliary_models`."
