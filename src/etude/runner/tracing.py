"""Spans and step rewards, which find their rollout through the context that they are made in."""

import inspect
import json
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, SupportsFloat, TypeVar, cast, overload
from weakref import WeakSet, WeakValueDictionary

from opentelemetry import trace as otel
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

from etude.schema.errors import CheckFailed, InvalidCode, InvalidValue
from etude.schema.records import Span
from etude.store.types import make_span, reward_span

Function = TypeVar("Function", bound=Callable[..., Any])
SendSpan = Callable[[Span], object]


@dataclass(eq=False)
class _Recording:
    add: SendSpan


_current: ContextVar[_Recording | None] = ContextVar("recording", default=None)
_running: WeakSet[_Recording] = WeakSet()
_setup_lock = threading.Lock()


@contextmanager
def recording(send: SendSpan) -> Iterator[None]:
    """Hands each of one attempt's spans to `send`, as it ends."""
    with _setup_lock:
        _listen()
    _running.add(active := _Recording(send))
    token = _current.set(active)
    try:
        yield
    finally:
        _current.reset(token)
        _running.discard(active)


def emit_reward(reward: float, name: str = "step") -> None:
    """Rewards the model's last reply. In a process that runs no rollout it does nothing."""
    if not isinstance(reward, SupportsFloat) or not math.isfinite(reward):
        raise InvalidValue(f"a step reward must be a finite number, not {reward!r:.60}.")
    if active := _current.get():
        active.add(reward_span(str(name), float(reward)))
    elif _running:
        raise CheckFailed(
            "emit_reward cannot tell which rollout this thread works for. Start the thread with "
            "contextvars.copy_context().run, or use asyncio.to_thread."
        )


@overload
def trace(target: Function, /) -> Function: ...
@overload
def trace(target: str, /, **attributes: Any) -> "_Trace": ...
def trace(target: Any, /, **attributes: Any) -> Any:
    """A span: `with trace("search", query=q) as span:`, `@trace("search")` or `@trace`."""
    if callable(target):
        return _Trace(getattr(target, "__name__", type(target).__name__), attributes)(target)
    return _Trace(target, attributes)


class _Trace:
    _block: AbstractContextManager[otel.Span]

    def __init__(self, name: str, attributes: Mapping[str, Any]) -> None:
        self._name = name
        self._attributes = {key: _simple(value) for key, value in attributes.items()}

    def _span(self) -> AbstractContextManager[otel.Span]:
        tracer = otel.get_tracer("etude")
        return tracer.start_as_current_span(self._name, attributes=self._attributes)

    def __enter__(self) -> otel.Span:
        self._block = self._span()
        return self._block.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._block.__exit__(*failure)

    def __call__(self, function: Function) -> Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidCode(f"{self._name} yields. Put `with etude.trace(...)` around its loop.")

        @wraps(function)
        def traced(*positional: object, **named: object) -> object:
            with self._span():
                return function(*positional, **named)

        @wraps(function)
        async def traced_async(*positional: object, **named: object) -> object:
            with self._span():
                return await function(*positional, **named)

        return cast(Function, traced_async if inspect.iscoroutinefunction(function) else traced)


def _simple(value: object) -> str | float:
    """Gives an attribute's value in a type that OpenTelemetry keeps."""
    return value if isinstance(value, str | int | float) else json.dumps(value, default=repr)


class _SpanRouter(SpanProcessor):
    def __init__(self) -> None:
        self._owners: WeakValueDictionary[int, _Recording] = WeakValueDictionary()

    def on_start(self, span: ReadableSpan, parent_context: Context | None = None) -> None:
        # A thread that was handed only its parent span belongs where that does.
        inherited = self._owners.get(span.parent.span_id) if span.parent else None
        if (owner := _current.get() or inherited) and span.context:
            self._owners[span.context.span_id] = owner

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and (owner := self._owners.get(span.context.span_id)):
            times = span.start_time or 0, span.end_time or 0
            own_id = otel.format_span_id(span.context.span_id)
            parent_id = otel.format_span_id(span.parent.span_id) if span.parent else None
            error = None if span.status.is_ok else span.status.description or "failed"
            owner.add(make_span(span.name, span.attributes or {}, times, own_id, parent_id, error))


class _DefaultProvider(TracerProvider):
    """Etude's own, which can be told from the agent's by its module."""


@cache
def _listen() -> None:
    """Joins the agent's own provider, if it has set one. Etude's own exports nothing."""
    if isinstance(otel.get_tracer_provider(), otel.ProxyTracerProvider):
        otel.set_tracer_provider(_DefaultProvider())
    if isinstance(provider := otel.get_tracer_provider(), TracerProvider):
        provider.add_span_processor(_SpanRouter())
