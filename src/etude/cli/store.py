"""`etude store`: serves a store of rollouts."""

import logging
from pathlib import Path

from etude.config import environment
from etude.store.routes import add_store_routes
from etude.store.sqlite import SqliteStore
from etude.utils.http import address_of, listening, new_app, require_token, serving
from etude.utils.processes import until_stopped, wait

log = logging.getLogger(__name__)


def run(file: Path, host: str | None, port: int | None) -> None:
    host, token = environment.host(host), environment.token()
    require_token(host, token)
    with (
        until_stopped(),
        listening(host, environment.store_port(port)) as listener,
        SqliteStore(file) as store,
    ):
        store.renew_leases()
        add_store_routes(app := new_app(), store, token)
        with serving(app, listener):
            log.info("The store %s is at %s", file, address_of(listener))
            wait()
