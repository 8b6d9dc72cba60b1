"""A server's request log and its Prometheus metrics. Neither holds anything that a user wrote."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPMethod

from fastapi import Request, Response
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from etude.traffic.writer import TrafficWriter

FEEDBACK_ROUTE = "/v1/feedback"
_CLIENT_LEFT = 499  # as nginx logs it
_POLLED = ("/health", "/metrics")
_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_MAX_LINES = 10_000  # that wait for a slow reader
_STDOUT = 1


@dataclass
class RequestNote:
    """What a route adds to its request's line in the log."""

    receipt: str = ""
    version: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0


def note_of(request: Request) -> RequestNote:
    note: RequestNote = request.scope[__name__]
    return note


class Monitor(Collector):
    """Counts a server's requests, and writes a line for each to standard output."""

    def __init__(self, version: Callable[[], str | None], writer: TrafficWriter | None) -> None:
        self._version, self._writer = version, writer
        self._lines = queue.Queue[str | None](_MAX_LINES)
        self._registry = ours = CollectorRegistry()
        ours.register(self)
        ProcessCollector(registry=ours)
        self._requests = Counter("etude_requests", "Requests.", ["route", "status"], registry=ours)
        self._tokens = Counter("etude_tokens", "Tokens read and written.", ["kind"], registry=ours)
        self._feedback = Counter("etude_feedback", "Acknowledged feedback.", registry=ours)
        self._seconds = Histogram(
            "etude_request_seconds", "Time to the end.", ["route"], buckets=_SECONDS, registry=ours
        )

    def collect(self) -> Iterator[Metric]:
        if version := self._version():
            yield InfoMetricFamily("etude_version", "What is served.", {"version": version})
        writer = self._writer
        is_recording = bool(writer and not writer.problem)
        yield GaugeMetricFamily("etude_recording", "Whether calls are being kept.", is_recording)
        recorded, dropped = (writer.recorded, writer.dropped) if writer else (0, 0)
        yield CounterMetricFamily("etude_recorded_calls", "Calls that were kept.", recorded)
        yield CounterMetricFamily("etude_dropped_calls", "Calls that could not be.", dropped)

    def metrics(self, request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._registry), headers={"content-type": media_type})

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            scope[__name__], status, started = RequestNote(), _CLIENT_LEFT, time.monotonic()

            async def sending(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await app(scope, receive, sending)
            except Exception:
                status = 500
                raise
            finally:
                self._count(scope, status, time.monotonic() - started)

        return watched

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Writes in a thread and under no lock, so that a pipe that nobody reads stops nothing."""

        output = os.dup(_STDOUT)

        def write() -> None:
            for line in iter(self._lines.get, None):
                with suppress(OSError):
                    os.write(output, f"{line}\n".encode())
            os.close(output)

        (thread := threading.Thread(target=write, name="etude-requests", daemon=True)).start()
        try:
            yield
        finally:
            self._write(None)
            thread.join(1)

    def _count(self, scope: Scope, status: int, seconds: float) -> None:
        # The route's pattern, since its path and its method are the client's own text.
        routes = (r.path for r in scope["app"].routes if r.endpoint is scope.get("endpoint"))
        note, route = scope[__name__], next(routes, "other")
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        self._tokens.labels("prompt").inc(note.prompt_tokens)
        self._tokens.labels("completion").inc(note.completion_tokens)
        self._feedback.inc(route == FEEDBACK_ROUTE and status == 200)
        if route not in _POLLED or status != 200:
            self._write(
                f"{datetime.now(UTC).isoformat(timespec='milliseconds')} {method} {route} {status} "
                f"id={note.receipt or '-'} version={note.version or '-'} "
                f"tokens={note.prompt_tokens}+{note.completion_tokens} seconds={seconds:.3f}"
            )

    def _write(self, line: str | None) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(line)
