from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from etude.rollouts.store import Outcome, StaleAttempt, Store
from etude.schema.records import Status
from tests.support.records import make_call, make_rollout

WON, CRASHED = Outcome(Status.SUCCEEDED, 1.0), Outcome(Status.ERRORED, error="crash")


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "store.db")) as opened:
        opened.enqueue([make_rollout("a", status=Status.QUEUED)])
        yield opened


def test_a_finished_rollout_outlives_the_store_and_is_not_queued_again(store, tmp_path):
    finished = store.finish(store.dequeue()[1], WON, max_attempts=1)
    with closing(Store(tmp_path / "store.db")) as reopened:
        reopened.enqueue([make_rollout("a")])
        reopened.release_running()
        assert reopened.dequeue() is None
        assert list(reopened.rollouts()) == [finished]


def test_only_the_last_attempt_counts_and_a_late_one_is_refused(store):
    _, late = store.dequeue()
    store.record(late, make_call("a", 0, [1], [2]))
    store.release_running()
    _, current = store.dequeue()
    for stale in (late, replace(current, key=late.key)):
        with pytest.raises(StaleAttempt):
            store.finish(stale, WON, max_attempts=1)
    kept = make_call("a", store.begin_call(current)[1], [1], [3], attempt=2)
    store.record(current, kept)
    assert store.finish(current, WON, max_attempts=1).attempts == 2
    with pytest.raises(StaleAttempt):
        store.record(current, replace(kept, index=1))
    assert (list(store.calls()), kept.index) == ([kept], 0)


def test_errors_are_retried_up_to_the_limit_and_interruptions_are_free(store):
    store.dequeue()
    store.release_running()
    statuses = [store.finish(store.dequeue()[1], CRASHED, max_attempts=2).status for _ in range(2)]
    assert statuses == [Status.QUEUED, Status.ERRORED]
    assert store.dequeue() is None


def test_an_attempt_cannot_end_as_running(store):
    with pytest.raises(ValueError, match="cannot end as running"):
        store.finish(store.dequeue()[1], Outcome(Status.RUNNING), max_attempts=1)


def test_no_rollout_is_leased_twice(store, tmp_path):
    store.enqueue(make_rollout(str(number)) for number in range(199))

    def drain(_):
        with closing(Store(tmp_path / "store.db")) as own:
            return [lease.rollout_id for _, lease in iter(own.dequeue, None)]

    with ThreadPoolExecutor(4) as pool:
        leased = [rollout_id for share in pool.map(drain, range(4)) for rollout_id in share]
    assert len(leased) == len(set(leased)) == 200
