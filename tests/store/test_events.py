from dataclasses import replace

import pytest

from etude import Outcome, Rules
from etude.schema.errors import InvalidValue
from etude.store.types import reward_span
from tests.store.support import WON, begin, record_call, span, transcript
from tests.support.records import make_call

DOWN = Outcome("errored", error="the model is down")
FULL = Outcome("context_exceeded", error="the prompt is too long")


def reward(store, lease, *amounts):
    store.add_spans(lease, spans := [reward_span("step", amount) for amount in amounts])
    return spans


def test_spans_are_numbered_as_they_arrive_and_kept_once(store):
    lease, other = begin(store), begin(store)
    store.add_spans(lease, [replace(span("z", deep={"é": [1, None]}), started_at=9.0), span("b")])
    store.add_spans(other, [span("a")])
    store.add_spans(lease, [span("b"), span("a")])
    spans = transcript(store, lease).spans
    assert [(each.index, each.name) for each in spans] == [(0, "z"), (1, "b"), (2, "a")]
    assert {(each.rollout_id, each.attempt) for each in spans} == {(lease.rollout_id, 1)}
    assert spans[0].attributes == {"deep": {"é": [1, None]}}


def test_calls_come_back_exactly_once_and_in_the_order_that_they_began(store):
    lease = begin(store)
    seed = transcript(store, lease).rollout.seed
    assert [store.begin_calls(lease, count) for count in (2, 1)] == [(seed, 0), (seed, 2)]
    tools = [{"name": "a", "x": 1}, {"name": "b", "y": None}]
    calls = [
        make_call(lease.rollout_id, n, [1], [2, 3], logprobs=[-0.1 - 0.2, -1e-300], tools=tools)
        for n in range(3)
    ]
    for batch in (calls[2:], calls[:2], calls[:2]):
        store.add_calls(lease, batch, "request")
    assert transcript(store, lease).calls == calls


def test_a_call_that_was_broken_off_as_the_agent_returned_is_still_recorded(store):
    lease = begin(store)
    store.begin_calls(lease, 1)
    store.finish(lease, WON)
    store.add_calls(lease, calls := [make_call(lease.rollout_id, 0, [1], [2])], "request")
    assert transcript(store, lease).calls == calls


def test_a_step_reward_counts_once_for_the_policys_last_reply(store):
    lease = begin(store)
    reward(store, lease, 8)
    record_call(store, lease)
    store.add_spans(lease, reward(store, lease, 0.25, 0.5))
    record_call(store, lease)
    record_call(store, lease)
    record_call(store, lease, auxiliary=True)
    reward(store, lease, -2)
    assert store.finish(lease, Outcome("succeeded")).reward == 6.75
    assert [call.step_reward for call in transcript(store, lease).calls] == [0.75, None, -2, None]


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (Outcome("succeeded", 0), 0),
        (Outcome("succeeded", error="the judge returned nan"), None),
        (Outcome("failed"), -1),
        (Outcome("errored"), None),
    ],
)
def test_step_rewards_are_not_added_to_any_other_result(store, outcome, expected):
    store.configure(Rules(failure_reward=-1))
    reward(store, lease := begin(store), 0.5)
    assert store.finish(lease, outcome).reward == expected


def test_step_rewards_of_a_replaced_attempt_do_not_count(store):
    reward(store, old := begin(store), 4)
    store.release(old)
    reward(store, new := store.dequeue().lease, 1)
    assert store.finish(new, Outcome("succeeded")).reward == 1


def test_step_rewards_that_overflow_give_no_reward(store):
    reward(store, lease := begin(store), 1e308, 1e308)
    rollout = store.finish(lease, Outcome("succeeded"))
    assert (rollout.reward, rollout.error) == (None, "the step rewards add up to inf")


@pytest.mark.parametrize(
    "amount", [float("nan"), float("inf"), pytest.param(10**400, id="huge"), "1", None]
)
def test_a_bad_step_reward_is_refused_with_all_that_came_with_it(store, amount):
    lease = begin(store)
    with pytest.raises(InvalidValue, match="step reward"):
        reward(store, lease, 1, amount)
    assert transcript(store, lease).spans == []


@pytest.mark.parametrize(
    ("fault", "then", "outcome", "expected"),
    [
        (DOWN, None, WON, ("errored", None)),
        (DOWN, None, Outcome("failed"), ("errored", None)),
        (DOWN, "another", WON, ("errored", None)),
        (DOWN, "same", WON, ("succeeded", 1)),
        (FULL, None, Outcome("errored"), ("context_exceeded", -1)),
        (FULL, None, WON, ("succeeded", 1)),
        (FULL, "another", Outcome("errored"), ("errored", None)),
    ],
)
def test_a_failed_request_decides_who_is_to_blame(store, fault, then, outcome, expected):
    store.configure(Rules(max_attempts=1, failure_reward=-1))
    store.add_fault(lease := begin(store), fault, "same")
    store.add_fault(lease, fault, "same")
    if then:
        record_call(store, lease, then)
    rollout = store.finish(lease, outcome)
    assert (rollout.status, rollout.reward) == expected
