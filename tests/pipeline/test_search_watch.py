"""An outage in a search is told from a bad candidate by who reported it, in any words."""

import pytest

from etude import Outcome, PromptTemplate, Rules, open_store
from etude.collection.replay import ReplayingStore
from etude.collection.sources.search import OutageDetector
from etude.schema.errors import TooManyErrors
from etude.schema.records import Status
from etude.store.types import RUNNER_FAULT
from tests.support.records import make_rollout

QUEUE = "search"
LIKE_AN_OUTAGE = Outcome("errored", error="The sampler failed: it gave no answer: ")


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path / "store.db") as store:
        store.configure(Rules(max_attempts=1), QUEUE)
        yield store


def search(store):
    return ReplayingStore(store, QUEUE, {"prompt": PromptTemplate("a")}, make_rollout("search"))


def try_a_candidate(store):
    searched = search(store)
    searched.publish({"prompt": PromptTemplate("b")})
    searched.enqueue([{}])
    return searched, store.dequeue(QUEUE).lease


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize("said", [Outcome("succeeded", 1.0), Outcome("errored", error="wrapped")])
def test_a_model_that_failed_is_an_outage_whatever_the_agent_made_of_it(store, said, is_resumed):
    searched, lease = try_a_candidate(store)
    store.add_fault(lease, Outcome("errored", error="reworded"), "request")
    store.finish(lease, said)
    with pytest.raises(TooManyErrors, match="reworded"):
        OutageDetector(store, QUEUE, search(store) if is_resumed else searched, 0.5).catch_up()
    assert store.get([lease.rollout_id], QUEUE)[0].status is Status.QUEUED


@pytest.mark.parametrize("is_noted", [False, True])
def test_a_candidates_own_error_is_none_whatever_it_says(store, is_noted):
    searched, lease = try_a_candidate(store)
    if is_noted:
        store.add_fault(lease, LIKE_AN_OUTAGE, RUNNER_FAULT)
    store.finish(lease, LIKE_AN_OUTAGE)
    OutageDetector(store, QUEUE, searched, 0.5).catch_up()
    assert store.get([lease.rollout_id], QUEUE)[0].status is Status.ERRORED
