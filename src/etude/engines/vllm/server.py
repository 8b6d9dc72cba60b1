"""A running server, ours or not, and the short requests that manage it."""

import functools
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httpx2

from etude.config.secrets import Redactor, reveal
from etude.engines.vllm.settings import VllmSettings
from etude.schema.errors import Outage, ServiceFailed
from etude.schema.records import Json

BUSY_STATUSES = (408, 429, 502, 503, 504)

_LONGEST_PAUSE = 30


class ServerError(ServiceFailed):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None if no answer came


class ServerOutage(Outage, ServerError):
    pass


@dataclass(frozen=True)
class Server:
    base_url: str  # ends with /v1
    key: str | None = field(repr=False)
    timeout_seconds: float
    max_retries: int = 0
    has_ended: Callable[[], bool] = lambda: False  # known only of a server that we started

    @staticmethod
    def attached(settings: VllmSettings) -> "Server":
        url = str(settings.base_url).rstrip("/").removesuffix("/v1") + "/v1"
        key = reveal(settings.api_key)
        return Server(url, key, settings.timeout_seconds, settings.max_retries)

    @property
    def client_options(self) -> dict[str, Any]:
        return {
            "headers": {"authorization": f"Bearer {self.key}"} if self.key else {},
            "timeout": self.timeout_seconds,
            "verify": _certificates(),
            # A proxy in the environment cannot reach this machine's loopback.
            "trust_env": urlsplit(self.base_url).hostname not in ("127.0.0.1", "localhost", "::1"),
        }

    def is_healthy(self, seconds: float = 5) -> bool:
        url = self.base_url.removesuffix("/v1") + "/health"
        try:
            with httpx2.Client(**self.client_options) as client:
                return client.get(url, timeout=seconds).status_code == 200
        except httpx2.HTTPError:
            return False

    def models(self) -> list[Json]:
        """The base model under each of its names, and the adapters, which have a `parent`."""
        response = self.ask("models")
        try:
            return [{**card, "id": str(card["id"])} for card in response.json()["data"]]
        except (ValueError, LookupError, TypeError):
            raise self.error(f"lists no models, but says {response.text!a:.200}", 200) from None

    def ask(self, path: str, body: Json | None = None) -> httpx2.Response:
        method, url = "GET" if body is None else "POST", f"{self.base_url}/{path}"
        attempt = 0
        while True:
            response = None
            try:
                with httpx2.Client(**self.client_options) as client:
                    response = client.request(method, url, json=body)
                if response.is_success:
                    return response
                error = self.refusal(response)
            except httpx2.HTTPError as cause:
                error = self.silence(cause)
            time.sleep(self.pause(error, attempt, response))
            attempt += 1

    def pause(self, error: ServerError, attempt: int, response: httpx2.Response | None) -> float:
        """Seconds to wait before trying again. Raises `error` if that is of no use."""
        may_pass = isinstance(error, ServerOutage)
        if not may_pass or attempt >= self.max_retries or self.has_ended():
            raise error
        asked = response.headers.get("retry-after", "") if response is not None else ""
        return min(float(asked) if asked.isdecimal() else 0.25 * 2.0**attempt, _LONGEST_PAUSE)

    def refusal(self, response: httpx2.Response) -> ServerError:
        try:
            said = response.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):
            said = response.text
        status = response.status_code
        return self.error(f"answered with status {status}: {said}", status)

    def silence(self, cause: Exception) -> ServerError:
        if isinstance(cause, httpx2.TimeoutException):
            limit = f"sampler.timeout_seconds ({self.timeout_seconds:g})"
            return self.error(f"was silent for {limit}")
        return self.error(f"gave no answer ({type(cause).__name__}: {cause})")

    def error(self, problem: str, status: int | None = None) -> ServerError:
        message = Redactor().also(self.key or "")(f"vLLM at {self.base_url} {problem}")
        kind = ServerOutage if status is None or status in BUSY_STATUSES else ServerError
        return kind(message[:1000].rstrip(". \n") + ".", status)


@functools.cache
def _certificates() -> ssl.SSLContext:
    """Shared, since loading them takes longer than a request."""
    return httpx2.create_ssl_context()
