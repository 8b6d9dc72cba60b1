import json
import threading
from dataclasses import replace

import pytest

import etude
from etude.schema.errors import NotFound
from etude.store import interface
from etude.store.interface import PAGE_SIZE, new_key
from tests.store.support import CRASHED, WON, begin, now
from tests.support.records import make_rollout

ODD_TASKS = [
    {},
    {"text": 'naïve 数学 🎲 \u2028 \0 "quoted" \\ \r\n', "ключ": "", "": None},
    {"nested": [[], {}, [{"a": [None, True, False]}]], "z": 1, "a": 2},
    {"big": 2**200, "low": -(2**63) - 1, "whole": 1.0, "zero": -0.0, "tiny": 5e-324},
    {"tools": [{"name": "a", "x": 1}, {"name": "b", "y": "007"}], "status": "succeeded"},
]


def ids_of(rollouts):
    return [rollout.rollout_id for rollout in rollouts]


def test_a_group_shares_its_task_and_differs_in_its_seeds(store):
    ids = store.enqueue(({"n": n} for n in (0, 0, 1)), group_size=2, split="val")
    rollouts = store.get(ids)
    assert [r.task["n"] for r in rollouts] == [0, 0, 0, 0, 1, 1]
    assert {(r.status, r.split, r.attempts, r.reward) for r in rollouts} == {
        ("queued", "val", 0, None)
    }
    distinct = [len({getattr(r, f) for r in rollouts}) for f in ("task_id", "group_id", "seed")]
    assert distinct == [2, 3, 6]


def test_odd_tasks_come_back_exactly(store):
    ids = store.enqueue(ODD_TASKS)
    assert json.dumps([r.task for r in store.get(ids)]) == json.dumps(ODD_TASKS)
    assert json.dumps([store.dequeue().rollout.task for _ in ids]) == json.dumps(ODD_TASKS)


def test_the_oldest_rollout_goes_first_of_one_queue_or_of_all(store):
    a1, b1, a2, b2 = (store.enqueue([{}], queue=queue)[0] for queue in "abab")
    taken = [store.dequeue(queue).lease for queue in ("b", None, None, None)]
    assert ids_of(taken) == [b1, a1, a2, b2]
    assert [lease.queue for lease in taken] == list("baab")
    assert store.dequeue() is None
    assert store.dequeue("unknown") is None


def test_an_attempt_comes_with_its_queues_rules_and_a_key_that_is_not_shown(store):
    rules = etude.Rules(timeout_seconds=5, max_attempts=7, auxiliary_models=("judge",))
    store.configure(rules)
    store.enqueue([{}])
    attempt = store.dequeue()
    assert attempt.rules == rules
    assert (attempt.rollout.status, attempt.rollout.attempts) == ("running", 1)
    assert attempt.lease.key not in repr(attempt)


def test_a_repeated_lease_gives_the_same_attempts(store):
    ids, keys = store.enqueue([{}] * 3), [new_key(), new_key()]
    first = store.lease(keys, None)
    assert store.lease(keys, None) == first
    assert ids_of(store.query(status="queued")) == ids[2:]


def test_a_repeated_lease_finds_a_later_attempt_when_an_earlier_one_has_ended(store):
    ids, keys = store.enqueue([{}] * 2), [new_key(), new_key()]
    _, second = store.lease(keys, None)
    store.cancel(ids[:1])
    assert store.lease(keys, None) == [second]


def test_adding_a_rollout_again_changes_nothing(store):
    store.add("default", [make_rollout("a", task={"n": 1})], None)
    finished = store.finish(store.dequeue().lease, WON)
    store.add("default", [make_rollout("a", task={"n": 2})], None)
    assert list(store.query()) == [finished]


def test_a_finished_rollout_starts_afresh_in_another_queue(store):
    finished = store.finish(begin(store), etude.Outcome("succeeded", 1, {"steps": 2}))
    store.add("again", [finished], None)
    blank = {"reward": None, "metrics": {}, "started_at": None, "ended_at": None, "attempts": 0}
    assert list(store.query(queue="again")) == [replace(finished, status="queued", **blank)]


def test_query_reads_every_page_in_order_and_filters(store):
    ids = store.enqueue([{}] * (2 * PAGE_SIZE + 1))
    store.enqueue([{}], queue="other")
    store.cancel(ids[1::2])
    assert ids_of(store.query()) == ids
    assert ids_of(store.query(status="queued")) == ids[::2]
    assert ids_of(store.query(status="running")) == []


def test_each_ending_is_read_once_in_the_order_that_it_came(store):
    first, second, retried = begin(store), begin(store), begin(store)
    store.finish(second, WON)
    store.finish(retried, CRASHED)
    page = store.ended("default", 0)
    store.finish(first, WON)
    later = store.ended("default", page.cursor)
    assert [ids_of(page.rollouts), ids_of(later.rollouts)] == [ids_of([second]), ids_of([first])]
    assert store.ended("default", later.cursor) == replace(later, rollouts=[])


def test_a_requeued_rollout_is_read_again_when_it_ends_again(store):
    ids = store.enqueue([{}])
    store.cancel(ids)
    cursor = store.ended("default", 0).cursor
    store.requeue(ids)
    assert store.ended("default", 0).rollouts == []
    finished = store.finish(store.dequeue().lease, WON)
    assert store.ended("default", cursor).rollouts == [finished]


def test_wait_returns_once_all_have_ended(store, monkeypatch):
    monkeypatch.setattr(interface, "POLL_SECONDS", 0.005)
    ids = store.enqueue([{}] * (PAGE_SIZE + 1))

    def work():
        while attempt := store.dequeue():
            store.finish(attempt.lease, WON)

    (worker := threading.Thread(target=work)).start()
    rollouts = store.wait(ids[::-1], timeout=60)
    worker.join()
    assert [(r.rollout_id, r.reward) for r in rollouts] == [(each, 1) for each in ids[::-1]]


def test_wait_gives_the_rollouts_as_they_are_at_its_timeout(store):
    ids = store.enqueue([{}] * 2)
    store.cancel(ids[:1])
    assert [r.status for r in store.wait(ids, timeout=0)] == ["cancelled", "queued"]
    assert store.wait([]) == []


def test_a_queue_pauses_while_its_gateway_is_not_heard_from(store, clock):
    rules = etude.Rules(unresponsive_seconds=10, gateway="")
    store.configure(rules, "stage")
    [paused], [other] = store.enqueue([{}], queue="stage"), store.enqueue([{}])
    clock.now += 11
    assert store.dequeue().lease.rollout_id == other
    assert store.dequeue() is None
    store.configure(rules, "stage")
    assert store.dequeue().lease.rollout_id == paused


def test_resources_get_a_new_version_only_when_they_change(store):
    first = {
        "llm": etude.LLM("http://127.0.0.1:1/v1", "small", "its-key"),
        "prompt": etude.PromptTemplate("¿{question}?"),
    }
    second = {"prompt": etude.PromptTemplate("{{ question }}", "jinja")}
    assert store.resources() == {}
    assert [store.publish(each) for each in (first, first, second, first)] == [1, 1, 2, 3]
    assert [store.resources(version) for version in (0, 1, 2, None)] == [{}, first, second, first]


def test_a_rollout_keeps_the_resources_that_it_was_queued_with(store):
    old, new = ({"prompt": etude.PromptTemplate(text)} for text in ("old", "new"))
    store.enqueue([{}])
    version = store.publish(old)
    store.enqueue([{}])
    store.publish(new)
    store.enqueue([{}])
    store.enqueue([{}], resources=version)
    assert [store.dequeue().resources for _ in range(4)] == [{}, old, new, old]


def test_an_unknown_id_undoes_the_whole_operation(store):
    lease = begin(store)
    with pytest.raises(NotFound, match="'nobody'"):
        store.cancel([lease.rollout_id, "nobody"])
    assert now(store, lease).status == "running"
