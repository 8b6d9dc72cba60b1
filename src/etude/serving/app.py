"""The server of `etude serve`: the model APIs, feedback, health and metrics."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from fastapi import FastAPI, Request, Response

from etude.engines.model import Model
from etude.gateway.routes import add_serving_routes, check_access
from etude.serving.feedback import take_feedback
from etude.serving.monitoring import FEEDBACK_ROUTE, Monitor
from etude.serving.recording import Recording, recorder_for
from etude.serving.versions import ServedVersion
from etude.utils.http import new_app, serving


@contextmanager
def answering(
    listener: socket.socket,
    model: Model,
    served: Callable[[], ServedVersion | None],
    token: str | None,
    recording: Recording | None = None,
) -> Iterator[None]:
    """Serves a model whose replies are a `VersionedModel`'s. `served` gives the present version."""
    app, monitor = server_app(model, served, token, recording)
    with (
        recording.running() if recording else nullcontext(),
        monitor.logging(),
        serving(app, listener, model.close),
    ):
        yield


def server_app(
    model: Model,
    served: Callable[[], ServedVersion | None],
    token: str | None,
    recording: Recording | None,
) -> tuple[FastAPI, Monitor]:
    def version() -> str | None:
        return now.id if (now := served()) else None

    def health() -> dict[str, object]:
        return {"version": version(), **(recording.health if recording else {"recording": False})}

    async def feedback(request: Request) -> Response:
        check_access(request, token)
        return await take_feedback(recording, request)

    async def metrics(request: Request) -> Response:
        check_access(request, token)
        return monitor.metrics(request)

    app, monitor = new_app(health), Monitor(version, recording.writer if recording else None)
    add_serving_routes(
        app,
        model,
        token,
        templates=lambda: now.templates() if (now := served()) else {},
        recorder=partial(recorder_for, recording),
    )
    app.add_route(FEEDBACK_ROUTE, feedback, ["POST"])
    app.add_route("/metrics", metrics)
    app.add_middleware(monitor.middleware)
    return app, monitor
