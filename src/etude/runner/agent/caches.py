"""Keeps DSPy's cache of replies, which is on by default, out of the way of rollouts.

It goes by the request alone. So it would answer a group's rollouts alike with no model asked, and
later give the policy's replies to the agent in production as its vendor's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import wrapt

_running: set[object] = set()


@contextmanager
def reply_cache_off() -> Iterator[None]:
    """Turns it off in the whole process, since an agent may call from any thread."""
    _wrap_on_import()
    _running.add(agent := object())
    try:
        yield
    finally:
        _running.discard(agent)


@cache
def _wrap_on_import() -> None:
    wrapt.register_post_import_hook(_wrap, "dspy.clients.cache")


def _wrap(module: ModuleType) -> None:
    for method in ("Cache.get", "Cache.put"):
        wrapt.wrap_function_wrapper(module, method, _unless_running)


def _unless_running(method: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    return None if _running else method(*args, **kwargs)
