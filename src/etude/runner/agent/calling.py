"""Calls the user's code, sync or async, so that it can be stopped."""

import asyncio
import contextlib
import contextvars
import ctypes
import inspect
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any


class Stopped(BaseException):
    """Raised in a thread whose attempt or search has ended. `except Exception` misses it."""


async def call(function: Callable[..., Any], arguments: Mapping[str, object]) -> object:
    if inspect.iscoroutinefunction(function):
        return await function(**arguments)
    future: Future[object] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        with contextlib.suppress(Stopped):
            try:
                future.set_result(function(**arguments))
            except Stopped:
                raise
            except StopIteration as error:
                # asyncio refuses this one, and would wait for ever.
                failure = RuntimeError("StopIteration").with_traceback(error.__traceback__)
                future.set_exception(failure)
            except BaseException as error:
                future.set_exception(error)

    # A daemon thread and no pool: a hung agent must hold up neither the others nor the exit.
    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
    thread.start()
    try:
        result = await asyncio.wrap_future(future)
    finally:
        if not future.done():
            stop(thread)
    return await result if inspect.isawaitable(result) else result


def stop(thread: threading.Thread) -> None:
    """Takes effect at the thread's next line of Python, so not while it is blocked in C."""
    if thread.ident and thread.is_alive():
        raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
        raise_in_thread(ctypes.c_ulong(thread.ident), ctypes.py_object(Stopped))


def describe(error: BaseException) -> str:
    """The error, and the line of the user's function that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [at for at, frame in enumerate(frames) if frame.filename == __file__]
    theirs = frames[ours[-1] + 1 :] if ours else []
    where = f" ({theirs[0].name}, line {theirs[0].lineno})" if theirs else ""
    return f"{type(error).__name__}: {error}{where}"
