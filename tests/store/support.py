from contextlib import contextmanager

from etude.schema.records import Span
from etude.store.routes import add_store_routes
from etude.store.types import Outcome
from etude.utils.http import address_of, listening, new_app, serving
from tests.support.records import make_call

TOKEN = "a-token-for-tests-0123"
WON = Outcome("succeeded", 1.0)
CRASHED = Outcome("errored", error="the sandbox died")


@contextmanager
def served(store, token=TOKEN, port=0):
    app = new_app()
    add_store_routes(app, store, token)
    with listening(port=port) as listener, serving(app, listener):
        yield address_of(listener)


def begin(store):
    """The lease of a new rollout."""
    store.enqueue([{}])
    return store.dequeue().lease


def now(store, lease):
    """The lease's rollout as it stands."""
    return store.get([lease.rollout_id], lease.queue)[0]


def transcript(store, lease):
    return store.transcripts([lease.rollout_id], lease.queue)[0]


def span(name, **attributes):
    return Span("", 0, 0, "span", name, attributes, 0.0, 1.0, name)


def record_call(store, lease, request_id="request", **fields):
    _, index = store.begin_calls(lease, 1)
    call = make_call(lease.rollout_id, index, [1, 2], [3], attempt=lease.attempt, **fields)
    store.add_calls(lease, [call], request_id)
    return call
