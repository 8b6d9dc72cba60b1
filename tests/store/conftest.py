import time
from types import SimpleNamespace

import pytest

from etude.store import sqlite, states
from etude.store.client import open_store
from tests.store.support import TOKEN, served


class Switch:
    """Lets one server serve each test's own store, since a server is slow to stop."""

    store = None

    def __getattr__(self, name):
        return getattr(self.store, name)


@pytest.fixture(scope="module")
def server():
    switch = Switch()
    with served(switch) as switch.address, open_store(switch.address, token=TOKEN) as switch.client:
        yield switch


@pytest.fixture
def local(tmp_path):
    with open_store(tmp_path / "store.db") as store:
        yield store


@pytest.fixture
def remote(server, local):
    server.store = local
    return server.client


@pytest.fixture(params=["local", "remote"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def clock(monkeypatch):
    """The store's time, which moves only when a test adds to `clock.now`."""
    clock = SimpleNamespace(now=float(int(time.time())), time=lambda: clock.now)
    for module in (sqlite, states):
        monkeypatch.setattr(module, "time", clock)
    return clock
