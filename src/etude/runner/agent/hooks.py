"""The user's code around each attempt."""

from collections.abc import Callable, Iterable
from typing import Any

from etude.runner.agent.calling import call, describe
from etude.runner.agent.program import instance_of
from etude.schema.errors import InvalidCode
from etude.schema.records import Rollout
from etude.utils.signatures import wanted_arguments


def as_list(hooks: object) -> list[object]:
    return list(hooks) if isinstance(hooks, Iterable) else [hooks]


class Hooks:
    def __init__(self, given: Iterable[object] = ()) -> None:
        self.before: list[Callable[..., Any]] = []
        self.after: list[Callable[..., Any]] = []
        for hook in map(instance_of, as_list(given)):
            before, after = (getattr(hook, f"{when}_rollout", None) for when in ("before", "after"))
            if not (before or after):
                raise InvalidCode(
                    f"the hook {hook!r:.60} needs a method named before_rollout or after_rollout."
                )
            self.before += [before] if before else []
            self.after += [after] if after else []
        for method in self.before + self.after:
            wanted_arguments(method, "hook", ())


async def run_hook(method: Callable[..., Any], rollout: Rollout) -> str | None:
    """How it failed, if it did."""
    offered = {"task": rollout.task, "rollout": rollout}
    try:
        await call(method, {name: offered[name] for name in wanted_arguments(method, "hook", ())})
    except BaseException as error:
        return f"a hook failed with {describe(error)}"
    return None
