"""The routes of the model APIs, and those of `etude serve`, which records nothing."""

import json
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import asdict
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from etude.config.environment import TOKEN_VARIABLE
from etude.config.secrets import Redactor
from etude.engines.model import Model
from etude.gateway.apis.base import ApiRequest, parse
from etude.gateway.apis.chat import ChatRequest
from etude.gateway.apis.completions import CompletionRequest
from etude.gateway.apis.responses import ResponseRequest
from etude.gateway.response import ApiResponse, CallRecorder
from etude.schema.limits import TOO_DEEP, nests_too_deeply
from etude.schema.resources import PromptTemplate
from etude.utils.http import ApiError, check_token, from_body, is_loopback, refuse_web_pages

# By their paths under /v1.
APIS: dict[str, type[ApiRequest]] = {
    "chat/completions": ChatRequest,
    "completions": CompletionRequest,
    "responses": ResponseRequest,
}


def add_api_routes(
    app: FastAPI,
    prefix: str,
    answer: Callable[[type[ApiRequest], Request], Awaitable[Response]],
    authorize: Callable[[Request], Awaitable[object]],
    model_names: Iterable[str],
) -> None:
    about = {"object": "model", "created": int(time.time()), "owned_by": "etude"}
    cards = [{"id": name, **about} for name in model_names]

    async def models(request: Request) -> Response:
        await authorize(request)
        if (name := request.path_params.get("name")) is None:
            return JSONResponse({"object": "list", "data": cards})
        # The policy answers to any name that is not another model's.
        return JSONResponse(next((card for card in cards if card["id"] == name), cards[0]))

    async def call(kind: type[ApiRequest], request: Request) -> Response:
        try:
            return await answer(kind, request)
        except ApiError as error:
            return kind.error_response(error)

    for path, kind in APIS.items():
        app.add_route(f"{prefix}/v1/{path}", partial(call, kind), ["POST"], path)
    app.add_route(f"{prefix}/v1/models", models)
    app.add_route(f"{prefix}/v1/models/{{name:path}}", models)


def read_json(body: bytes) -> object:
    try:
        content: object = json.loads(body)
        # Python reads NaN and half characters, which could be neither tokenized nor sent on.
        json.dumps(content, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if nests_too_deeply(content):
        raise ApiError(400, "invalid_json", f"In a body, {TOO_DEEP}.")
    return content


def add_serving_routes(
    app: FastAPI,
    model: Model,
    token: str | None,
    prefix: str = "",
    templates: Callable[[], Mapping[str, PromptTemplate]] = dict,
) -> None:
    async def authorize(request: Request) -> None:
        check_token(request, token)
        if not token:
            refuse_web_pages(request)

    async def resources(request: Request) -> Response:
        await authorize(request)
        # A page whose own name has been pointed at loopback sends no Origin with a GET.
        if not token and not is_loopback(request.url.hostname or ""):
            raise ApiError(403, "forbidden", f"Ask 127.0.0.1, or set {TOKEN_VARIABLE}.")
        # Masked, as the model read them when it was scored.
        return JSONResponse(Redactor()({name: asdict(t) for name, t in templates().items()}))

    async def answer(kind: type[ApiRequest], request: Request) -> Response:
        await authorize(request)
        return await from_body(
            request, lambda body: ApiResponse(parse(kind, read_json(body)), model, CallRecorder())
        )

    add_api_routes(app, prefix, answer, authorize, [model.name])
    app.add_route(f"{prefix}/v1/resources", resources)
