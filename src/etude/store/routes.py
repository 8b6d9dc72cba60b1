"""Serves a store: each operation is `POST /store/<name>`, with its arguments as a JSON object."""

import json

from fastapi import FastAPI, Request, Response

from etude.schema.errors import InputError, suggest
from etude.store import wire
from etude.store.interface import OPERATIONS, Store
from etude.store.types import StaleAttempt
from etude.utils.http import ApiError, check_token, read_body, refuse_web_pages


def add_store_routes(app: FastAPI, store: Store, token: str | None) -> None:
    async def perform(request: Request) -> Response:
        check_token(request, token)
        refuse_web_pages(request)
        if (name := request.path_params["operation"]) not in OPERATIONS:
            raise ApiError(404, "unknown_url", f"No such operation. {suggest(name, OPERATIONS)}")
        try:
            given = json.loads(await read_body(request) or b"{}")
        except (ValueError, RecursionError) as error:
            raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
        try:
            result = getattr(store, name)(**wire.operation(name).parse(given))
        except StaleAttempt as error:
            raise ApiError(409, "stale_attempt", str(error)) from None
        except InputError as error:
            raise ApiError.of(400, "invalid_value", error) from None
        return Response(wire.to_text(result), media_type="application/json")

    app.add_route(f"{wire.PREFIX}/{{operation}}", perform, ["POST"])
