from dataclasses import replace

import numpy as np
import pytest

from etude import Outcome, Rules
from etude.schema.errors import Conflict, InvalidValue
from etude.store.types import StaleAttempt
from tests.store.support import CRASHED, WON, begin, now, record_call, span, transcript
from tests.support.records import make_call


def assert_powerless(store, lease):
    before = transcript(store, lease)
    for act in (
        lambda: store.finish(lease, Outcome("succeeded", 5.0)),
        lambda: store.release(lease),
        lambda: store.add_spans(lease, [span("late")]),
        lambda: store.begin_calls(lease, 1),
        lambda: store.add_calls(lease, [make_call(lease.rollout_id, 9, [1], [2])], "late"),
        lambda: store.add_fault(lease, CRASHED, "late"),
    ):
        with pytest.raises(StaleAttempt):
            act()
    assert not store.is_running(lease)
    assert store.heartbeat([lease]) == [False]
    assert transcript(store, lease) == before


def test_a_result_is_kept_with_its_metrics_and_times(store, clock):
    lease, started_at = begin(store), clock.now
    clock.now += 3
    rollout = store.finish(lease, Outcome("succeeded", np.float32(0.5), {"steps": np.int64(2)}))
    assert (rollout.status, rollout.reward, rollout.metrics) == ("succeeded", 0.5, {"steps": 2})
    assert (rollout.started_at, rollout.ended_at) == (started_at, clock.now)
    assert now(store, lease) == rollout


def test_no_reward_is_not_read_as_zero(store):
    assert store.finish(begin(store), Outcome("succeeded")).reward is None
    assert store.finish(begin(store), Outcome("succeeded", 0)).reward == 0


@pytest.mark.parametrize("status", ["failed", "context_exceeded"])
def test_the_policys_failure_is_scored_and_not_retried(store, status):
    store.configure(Rules(failure_reward=-2))
    rollout = store.finish(begin(store), Outcome(status, 1.0, error="no answer \ud83d"))
    assert (rollout.status, rollout.reward, rollout.error) == (status, -2, "no answer \ud83d")
    assert store.dequeue() is None


@pytest.mark.parametrize("status", ["errored", "timed_out"])
def test_an_infrastructure_failure_is_retried_to_the_limit_and_never_scored(store, status):
    store.configure(Rules(max_attempts=2))
    store.enqueue([{}])
    results = [store.finish(store.dequeue().lease, Outcome(status, 1.0)) for _ in range(2)]
    assert [(r.status, r.attempts, r.reward) for r in results] == [
        ("queued", 1, None),
        (status, 2, None),
    ]
    assert store.dequeue() is None


def test_a_retry_keeps_its_place_and_nothing_of_the_failed_attempt(store):
    failed = begin(store)
    store.enqueue([{}])
    record_call(store, failed)
    store.add_spans(failed, [span("first")])
    store.add_fault(failed, CRASHED, "request")
    store.finish(failed, CRASHED)
    retry = store.dequeue()
    assert (retry.lease.rollout_id, retry.lease.attempt) == (failed.rollout_id, 2)
    assert (retry.rollout.error, retry.rollout.ended_at) == (None, None)
    call = record_call(store, retry.lease, "another")
    assert store.finish(retry.lease, WON).reward == 1
    recorded = transcript(store, retry.lease)
    assert (recorded.calls, call.index) == ([call], 0)
    assert [each.name for each in recorded.spans] == ["final"]


def test_heartbeats_keep_only_their_own_attempt_alive(store, clock):
    store.configure(Rules(unresponsive_seconds=10, max_attempts=1))
    heard, silent = begin(store), begin(store)
    clock.now += 9
    assert store.heartbeat([heard]) == [True]
    clock.now += 9
    assert store.heartbeat([heard, silent]) == [True, False]
    rollout = now(store, silent)
    assert (rollout.status, rollout.reward) == ("unresponsive", None)
    assert "10 s (runners.unresponsive_seconds)" in rollout.error


def test_heartbeats_do_not_outlast_the_deadline(store, clock):
    store.configure(Rules(timeout_seconds=20, unresponsive_seconds=10, max_attempts=1))
    lease, alive = begin(store), []
    for _ in range(4):
        clock.now += 8
        alive += store.heartbeat([lease])
    assert alive == [True, True, True, False]
    assert now(store, lease).status == "timed_out"
    assert_powerless(store, lease)


def test_every_kind_of_failure_counts_toward_the_same_limit(store, clock):
    store.finish(begin(store), CRASHED)
    store.finish(store.dequeue().lease, Outcome("timed_out"))
    lease = store.dequeue().lease
    clock.now += 61
    assert not store.is_running(lease)
    assert store.dequeue() is None
    assert (now(store, lease).status, now(store, lease).attempts) == ("unresponsive", 3)


@pytest.mark.parametrize("cause", ["silence", "error", "release", "release_running", "requeue"])
def test_a_replaced_attempt_can_record_nothing(store, clock, cause):
    old = begin(store)
    ids = [old.rollout_id]
    {
        "silence": lambda: setattr(clock, "now", clock.now + 61),
        "error": lambda: store.finish(old, CRASHED),
        "release": lambda: store.release(old),
        "release_running": lambda: store.release_running("default"),
        "requeue": lambda: (store.cancel(ids), store.requeue(ids)),
    }[cause]()
    assert_powerless(store, old)
    new = store.dequeue().lease
    assert_powerless(store, old)
    assert_powerless(store, replace(old, attempt=new.attempt))
    assert store.finish(new, WON).attempts == 2
    assert_powerless(store, old)
    assert [rollout.reward for rollout in store.ended("default", 0).rollouts] == [1]


def test_a_lease_needs_its_own_key(store):
    mine, other = begin(store), begin(store)
    for key in (other.key, "", "clé"):
        assert_powerless(store, replace(mine, key=key))
    assert store.is_running(mine)


def test_an_attempt_that_was_refused_as_overdue_stays_ended(store, local, clock):
    lease = begin(store)
    clock.now += 61
    with pytest.raises(StaleAttempt):
        store.begin_calls(lease, 1)
    local.renew_leases()
    assert not store.is_running(lease)


def test_a_server_that_was_down_does_not_blame_its_runners(local, clock):
    lease = begin(local)
    clock.now += 600
    local.renew_leases()
    assert local.finish(lease, WON).attempts == 1


@pytest.mark.parametrize("outcome", [WON, CRASHED, Outcome("failed"), Outcome("succeeded")])
def test_a_repeated_result_gets_the_same_answer_and_counts_once(store, outcome):
    store.configure(Rules(max_attempts=2))
    lease = begin(store)
    first, recorded = store.finish(lease, outcome), transcript(store, lease)
    assert store.finish(lease, outcome) == first
    assert transcript(store, lease) == recorded
    with pytest.raises(StaleAttempt):
        store.finish(replace(lease, key="another"), outcome)


@pytest.mark.parametrize("status", ["queued", "running", "unresponsive", "cancelled"])
def test_a_runner_cannot_give_a_status_that_is_the_stores(store, status):
    lease = begin(store)
    with pytest.raises(InvalidValue, match=str(status)):
        store.finish(lease, Outcome(status))
    assert store.is_running(lease)


@pytest.mark.parametrize("status", ["succeeded", "failed", "context_exceeded"])
def test_a_scored_rollout_never_changes(store, status):
    lease = begin(store)
    scored = store.finish(lease, Outcome(status, 1.0))
    for other in ("succeeded", "failed", "context_exceeded", "errored", "timed_out"):
        with pytest.raises(StaleAttempt):
            store.finish(lease, Outcome(other, 2.0))
    with pytest.raises(StaleAttempt):
        store.release(lease)
    with pytest.raises(Conflict, match=lease.rollout_id):
        store.requeue([lease.rollout_id])
    store.cancel([lease.rollout_id])
    store.release_running("default")
    assert now(store, lease) == scored


def test_cancel_ends_waiting_and_running_rollouts_once(store):
    lease = begin(store)
    ids = [lease.rollout_id, *store.enqueue([{}])]
    store.cancel(ids + ids)
    store.cancel(ids)
    ended = store.ended("default", 0).rollouts
    assert [(r.status, r.reward) for r in ended] == [("cancelled", None)] * 2
    assert store.dequeue() is None
    assert_powerless(store, lease)


def test_requeue_gives_a_fresh_set_of_attempts_and_leaves_live_rollouts_alone(store):
    store.configure(Rules(max_attempts=2))
    running, [spent] = begin(store), store.enqueue([{}])
    statuses = []
    for _ in range(2):
        statuses += [store.finish(store.dequeue().lease, CRASHED).status for _ in range(2)]
        store.requeue([running.rollout_id, spent])
        store.requeue([running.rollout_id, spent])
    assert statuses == ["queued", "errored"] * 2
    assert store.is_running(running)
    [waiting] = store.query(status="queued")
    assert (waiting.attempts, waiting.error, waiting.ended_at) == (4, None, None)


def test_handing_back_uses_up_no_attempt(store, clock):
    store.configure(Rules(max_attempts=1))
    store.release(begin(store))
    store.dequeue()
    clock.now += 10**6
    store.release_running("default")
    store.release_running("default")
    assert store.finish(store.dequeue().lease, WON).attempts == 3


def test_taking_back_a_queues_leases_spares_other_queues(store):
    lease = begin(store)
    store.release_running("other")
    assert store.is_running(lease)
