"""Where a stage's store and gateway are, and who runs the agent."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fastapi import FastAPI

from etude.config import environment
from etude.config.settings import RunnerSettings
from etude.gateway.recording import Gateway
from etude.schema.files import write_text
from etude.store.client import open_store
from etude.store.interface import Store
from etude.store.routes import add_store_routes
from etude.store.types import DEFAULT_QUEUE
from etude.utils.http import address_of, listening, new_app, require_token, serving

log = logging.getLogger(__name__)

_STORE_PATIENCE_SECONDS = 600


@contextmanager
def stage_store(runners: RunnerSettings, path: Path) -> Iterator[tuple[Store, str]]:
    """The store and the stage's queue in it, which are the same when the stage resumes."""
    url = environment.separate_store(runners.store) if runners.are_external else None
    queue = DEFAULT_QUEUE
    if url:
        if not (name_file := path.with_suffix(".queue")).exists():
            write_text(name_file, f"stage-{secrets.token_hex(8)}")
        queue = name_file.read_text()
    with open_store(url or path, patience=_STORE_PATIENCE_SECONDS) as store:
        yield store, queue


@contextmanager
def hosted(
    gateway: Gateway,
    runners: RunnerSettings,
    add_routes: Callable[[FastAPI, Gateway], None] | None = None,
    ray_token: str | None = None,
) -> Iterator[str]:
    """Serves the gateway, and gives its address. With `ray_token`, the store is there too."""
    store, app = gateway.store, new_app()
    gateway.add_routes(app)
    if add_routes:
        add_routes(app, gateway)
    host, port = environment.DEFAULT_HOST, 0
    serves_store = runners.are_external and not store.url
    if runners.are_external:
        host = environment.host(runners.host)
        port = environment.store_port(runners.port) if serves_store else runners.port or 0
        require_token(host, environment.token())
    if serves_store:
        add_store_routes(app, store, environment.token())
    elif ray_token:
        host, port = environment.host(runners.host), runners.port or 0
        add_store_routes(app, store, ray_token)
    with listening(host, port) as listener, serving(app, listener, gateway.close):
        address = address_of(listener)
        if runners.are_external:
            log.info("Runners join with: etude runner --store %s", store.url or address)
        yield address
