"""Which attempt a model call belongs to, when its agent takes no `llm` and has its own client.

A context variable says so. asyncio passes it to tasks, and this module to threads and their pools.
"""

import asyncio
import inspect
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import wrapt

from etude.config.placeholders import placeholders
from etude.schema.errors import InvalidCode
from etude.schema.resources import LLM

_LINGER_SECONDS = 10.0
_TICK_SECONDS = 0.01
_POOL_METHODS = ("apply_async", "_map_async", "imap", "imap_unordered")
# What these call is the user's code, and no work of Etude's own.
_CALLING_THE_AGENT = ("etude.runner.agent.", "etude.config.references")
_HINT = (
    "Call the model from the agent itself, from a thread or task that it starts and waits for, or "
    "through a ThreadPoolExecutor. Or have the agent take `llm`, and pass that on."
)
_NO_OWNER = f"a model call came from a thread or process that works for no one rollout. {_HINT}"
_TOO_LATE = f"a model call came after its rollout had ended. {_HINT}"
_IN_ANOTHER_PROCESS = (
    "the agent used another process, and never called the model that is being trained. Calls are "
    "not followed there: make the agent a command, or have it take `llm` and pass that on."
)
_USING_PROCESSES = (
    ("os", "system"),
    ("subprocess", "Popen.__init__"),
    ("multiprocessing.process", "BaseProcess.start"),
    ("concurrent.futures.process", "ProcessPoolExecutor.submit"),
)


@dataclass(eq=False)
class _Attempt:
    llm: LLM
    process: int = field(default_factory=os.getpid)
    is_open: bool = True
    has_called: bool = False
    has_shared_helper: bool = False
    helpers: set[threading.Thread | asyncio.Task[Any]] = field(default_factory=set)  # that called
    fault: str | None = None
    # A fault only if it makes no call. Without one, it may just have had no need of the model.
    doubt: str | None = None


@dataclass(frozen=True)
class _Caller:
    """For whom some code runs. With no attempt, it is a judge, a hook or Etude."""

    attempt: _Attempt | None = None
    thread: threading.Thread | None = None  # one that the agent started


_caller: ContextVar[_Caller | None] = ContextVar("caller", default=None)
_running: set[_Attempt] = set()


@contextmanager
def _as(caller: _Caller | None) -> Iterator[None]:
    token = _caller.set(caller)
    try:
        with placeholders("running" if caller and caller.attempt else None):
            yield
    finally:
        _caller.reset(token)


@contextmanager
def calls_untouched() -> Iterator[None]:
    """Lets the block's model calls go where they are addressed."""
    with _as(_Caller()):
        yield


@asynccontextmanager
async def calls_sent_to(llm: LLM) -> AsyncIterator[None]:
    """Credits the block's model calls to an attempt. It fails if any may have gone astray."""
    _running.add(attempt := _Attempt(llm))
    try:
        with _as(_Caller(attempt)):
            yield
    except Exception:
        await _close(attempt)
        raise
    else:
        await _close(attempt)
    finally:
        attempt.is_open = False
        _running.discard(attempt)


async def _close(attempt: _Attempt) -> None:
    """Raises what the agent's own error handling may have hidden."""
    attempt.is_open = False
    _running.discard(attempt)
    helpers, since = attempt.helpers - {asyncio.current_task()}, time.monotonic()
    while any(h.is_alive() if isinstance(h, threading.Thread) else not h.done() for h in helpers):
        # One that stays, as a queue's worker does, may have made other rollouts' calls too.
        if time.monotonic() > since + _LINGER_SECONDS:
            attempt.has_shared_helper = True
            raise InvalidCode(f"a thread or task that called the model outlived the agent. {_HINT}")
        await asyncio.sleep(_TICK_SECONDS)
    if attempt.fault:
        raise InvalidCode(attempt.fault)
    if attempt.doubt and not attempt.has_called:
        raise InvalidCode(attempt.doubt)


def destination() -> LLM | None:
    """Where a call to a provider's model goes in its place. None leaves it as it is."""
    caller = _current()
    if caller is None and (not _running or threading.current_thread() is threading.main_thread()):
        return None
    if caller and not caller.attempt:
        return None
    attempt = caller and caller.attempt
    if not (caller and attempt) or attempt.has_shared_helper or attempt.process != os.getpid():
        # Any of them may be the one that is waiting for it.
        for running in list(_running):
            running.fault = _NO_OWNER
        raise InvalidCode(_NO_OWNER)
    if not attempt.is_open:
        # It may be from a worker that this attempt started, and that others now wait for.
        for running in list(_running):
            running.doubt = _TOO_LATE
        raise InvalidCode(_TOO_LATE)
    attempt.has_called = True
    attempt.helpers.update(filter(None, [caller.thread]))
    with suppress(RuntimeError):  # outside an event loop
        attempt.helpers.update(filter(None, [asyncio.current_task()]))
    return attempt.llm


def note_other_model(address: str) -> None:
    """Notes a call that looks like a model's, to an address that is no provider's."""
    if (attempt := _own_attempt()) and not attempt.llm.base_url.startswith(f"{address}/"):
        attempt.doubt = (
            f"the agent called a model at {address}, and never the one that is being trained. Set "
            "OPENAI_BASE_URL or ANTHROPIC_BASE_URL to its client's base URL."
        )


def _own_attempt() -> _Attempt | None:
    return caller.attempt if (caller := _caller.get()) else None


def _current() -> _Caller | None:
    """The caller that the context names, or else Etude if its code is the nearest on the stack."""
    if caller := _caller.get():
        return caller
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("etude.") and module not in (__name__, f"{__package__}.redirect"):
            return None if module.startswith(_CALLING_THE_AGENT) else _Caller()
    return None


def follow_threads() -> None:
    """Has threads work for whoever started them, and a pool's jobs for whoever gave them."""
    wrapt.wrap_function_wrapper("threading", "Thread.start", _start)
    wrapt.wrap_function_wrapper("concurrent.futures", "ThreadPoolExecutor.submit", _submit)
    for method in _POOL_METHODS:
        wrapt.wrap_function_wrapper("multiprocessing.pool", f"ThreadPool.{method}", _submit)


def note_processes() -> None:
    """Has each attempt note that it used another process, where a call would reach the provider."""
    for module, name in _USING_PROCESSES:
        wrapt.wrap_function_wrapper(module, name, _use_process)


def _use_process(use: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    if attempt := _own_attempt():
        attempt.doubt = attempt.doubt or _IN_ANOTHER_PROCESS
    return use(*args, **kwargs)


def _run_as(caller: _Caller | None, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _as(caller):
        return work(*args, **kwargs)


def _start(start: Callable[..., Any], thread: Any, args: Any, kwargs: Any) -> Any:
    if (caller := _current()) and thread.ident is None:
        work = thread.run

        def run() -> None:
            del thread.run  # a cycle, which would keep the thread's arguments alive
            _run_as(replace(caller, thread=thread), work)

        thread.run = run
    return start(*args, **kwargs)


def _submit(submit: Callable[..., Any], pool: object, args: Any, kwargs: Any) -> Any:
    if not args:
        return submit(**kwargs | {"func": partial(_run_as, _current(), kwargs["func"])})
    return submit(partial(_run_as, _current(), args[0]), *args[1:], **kwargs)
