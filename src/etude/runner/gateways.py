"""The gateway's address for each attempt."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import quote, urlsplit

import httpx2

from etude.config.environment import DEFAULT_HOST
from etude.config.settings import EndpointSettings
from etude.runner.agent.harness import RolloutRequest
from etude.schema.resources import LLM
from etude.store.interface import Store
from etude.store.types import Attempt
from etude.utils.http import address_of, bypass_proxies, listening, new_app, serving

_Key = tuple[str, tuple[tuple[str, LLM], ...]]


class GatewayResolver:
    """Finds the gateway that records an attempt's calls, or serves one for a queue with none."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._own: dict[_Key, tuple[str, ExitStack]] = {}
        self._users: Counter[_Key] = Counter()
        self._http = httpx2.AsyncClient(trust_env=False, timeout=30) if store.url else None
        bypass_proxies(DEFAULT_HOST)

    @contextmanager
    def request(self, attempt: Attempt) -> Iterator[RolloutRequest]:
        rules = attempt.rules
        models = {name: r for name, r in attempt.resources.items() if isinstance(r, LLM)}
        if rules.gateway is not None:
            origin = rules.gateway or str(self._store.url)
            bypass_proxies(str(urlsplit(origin).hostname))
            yield _request(attempt, origin, rules.model, list(rules.auxiliary_models))
        elif "llm" not in models:
            yield RolloutRequest(attempt.rollout, None, attempt.resources)
        else:
            key = (attempt.lease.queue, tuple(models.items()))
            self._users[key] += 1
            try:
                others = [name for name in models if name != "llm"]
                yield _request(attempt, self._serve(key), models["llm"].model, others)
            finally:
                self._users[key] -= 1

    async def is_up(self, attempt: Attempt) -> bool:
        """Whether the gateway answers. One apart from its store can die unseen by the runner."""
        if not (self._http and attempt.rules.gateway):
            return True
        try:
            return (await self._http.get(f"{attempt.rules.gateway}/health")).is_success
        except httpx2.TransportError:
            return False

    async def close(self) -> None:
        for _, server in self._own.values():
            await asyncio.to_thread(server.close)
        if self._http:
            await self._http.aclose()

    def _serve(self, key: _Key) -> str:
        from etude.engines.openai.model import EndpointModel
        from etude.gateway.recording import Gateway

        if key not in self._own:
            for unused in [other for other in self._own if not self._users[other]]:
                self._own.pop(unused)[1].close()
            queue, resources = key
            models = {
                name: EndpointModel(EndpointSettings(base_url=r.base_url, model=r.model), r.api_key)
                for name, r in resources
            }
            app, server = new_app(), ExitStack()
            gateway = Gateway(self._store, queue, models.pop("llm"), models)
            gateway.add_routes(app)
            listener = server.enter_context(listening())
            server.enter_context(serving(app, listener, gateway.close))
            self._own[key] = address_of(listener), server
        return self._own[key][0]


def _request(attempt: Attempt, origin: str, model: str, auxiliary: list[str]) -> RolloutRequest:
    lease = attempt.lease
    address = f"{origin}/rollouts/{quote(lease.rollout_id, safe='')}/attempts/{lease.attempt}/v1"
    helpers = {name: LLM(address, name, lease.key).named(name) for name in auxiliary}
    resources = {name: value for name, value in attempt.resources.items() if name != "llm"}
    return RolloutRequest(attempt.rollout, LLM(address, model, lease.key), resources | helpers)
