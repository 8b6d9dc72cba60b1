"""The server of `etude serve`: the model APIs, feedback, health and metrics."""

import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial

from fastapi import FastAPI, Request, Response

from etude.gateway.routes import add_serving_routes, check_access
from etude.schema.resources import PromptTemplate
from etude.serving.feedback import take_feedback
from etude.serving.monitoring import FEEDBACK_ROUTE, Monitor
from etude.serving.recording import Recording, receive
from etude.serving.router import Router
from etude.serving.visit import Caller, Visit
from etude.utils.http import new_app, serving


@contextmanager
def answering(
    listener: socket.socket, router: Router, token: str | None, recording: Recording | None = None
) -> Iterator[None]:
    app, monitor = server_app(router, token, recording)
    with (
        recording.running() if recording else nullcontext(),
        monitor.logging(),
        serving(app, listener, router.close),
    ):
        yield


def server_app(
    router: Router, token: str | None, recording: Recording | None
) -> tuple[FastAPI, Monitor]:
    def version() -> str | None:
        return now.id if (now := router.champion) else None

    def health() -> dict[str, object]:
        status = router.canary_status
        canary = {"canary": status} if status and status["version"] in router.loaded else {}
        recorded = recording.health if recording else {"recording": False}
        return {"version": version(), **canary, **recorded}

    async def templates(request: Request) -> Mapping[str, PromptTemplate]:
        await Visit(router, caller := Caller.of(request, {})).recall()
        served = router.champion and router.version(router.seat(caller.voter, caller.session)[0])
        return served.templates() if served else {}

    async def feedback(request: Request) -> Response:
        check_access(request, token)
        return await take_feedback(recording, request)

    async def metrics(request: Request) -> Response:
        check_access(request, token)
        return monitor.metrics(request)

    app, monitor = new_app(health), Monitor(version, recording.writer if recording else None)
    anybody, each = Visit(router, Caller()), partial(receive, router, recording)
    add_serving_routes(app, anybody, token, templates=templates, receive=each)
    app.add_route(FEEDBACK_ROUTE, feedback, ["POST"])
    app.add_route("/metrics", metrics)
    app.add_middleware(monitor.middleware)
    return app, monitor
