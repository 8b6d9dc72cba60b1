"""Middleware that has a vLLM server ask for its key on every route, and not only under /v1.

The routes that load weights and put it to sleep would otherwise be open to the machine's users.
This file is copied to where vLLM's Python finds it, so it imports only the standard library.
"""

import os
import secrets
from typing import Any


class KeyGuard:
    def __init__(self, app: Any) -> None:
        self._app, self._expected = app, f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or secrets.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body"})
