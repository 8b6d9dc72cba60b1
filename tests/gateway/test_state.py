"""What /v1/responses remembers, for whom, and how much."""

import openai
import pytest

from etude.gateway.state import ResponseStore
from etude.training.samples import prefix_breaks
from tests.gateway.test_responses import FLAT_TOOLS, THOUGHT, respond
from tests.support.calls import HELLO, hermes
from tests.support.scripted import Pause, scripted

LOOKING = f"{THOUGHT}Looking.\n{hermes()}\n{hermes('Oslo')}"
# What the next request holds of a response.
WAYS = {
    "chained": lambda r: {"given": [], "previous_response_id": r.id},
    "references": lambda r: {
        "given": [*HELLO, *({"type": "item_reference", "id": item.id} for item in r.output)]
    },
    "ids": lambda r: {"given": [*HELLO, *({"id": item.id} for item in r.output)]},
    "hollow reasoning": lambda r: {
        "given": [*HELLO, {"type": "reasoning", "id": r.output[0].id, "summary": []}, *r.output[1:]]
    },
}


def converse(attempt, way, stream):
    options = {"instructions": "Be brief.", "tools": FLAT_TOOLS}
    first = respond(attempt, stream=stream, **options)
    first = [*first][-1].response if stream else first
    request = way(first)
    request["given"] += [
        {"type": "function_call_output", "call_id": item.call_id, "output": "Rain."}
        for item in first.output[2:]
    ]
    return respond(attempt, **request, **options)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_stored_conversation_gives_the_records_of_one_that_is_sent_whole(site, way, stream):
    stateful, whole = (site.attempt(scripted(LOOKING, "Rain.", template="hermes")) for _ in "ab")
    assert converse(stateful, WAYS[way], stream).output_text == "Rain."
    converse(whole, lambda response: {"given": [*HELLO, *response.output]}, stream)
    assert (stateful.records, prefix_breaks(stateful.calls)) == (whole.records, 0)


def test_a_chain_may_branch_and_carries_no_instructions(site):
    attempt = site.attempt(scripted("Hi"))
    first = respond(attempt, "a", instructions="Be brief.")
    second = respond(attempt, "b", previous_response_id=first.id)
    respond(attempt, "c", previous_response_id=second.id)
    respond(attempt, "d", previous_response_id=first.id)
    seen = [[message["content"] for message in call.messages] for call in attempt.calls[2:]]
    assert seen == [["a", "Hi", "b", "Hi", "c"], ["a", "Hi", "d"]]
    assert second.previous_response_id == first.id


def refusals(client, response_id, item_id):
    """How each way of using a response is refused."""
    create, reference = client.responses.create, [{"type": "item_reference", "id": item_id}]
    found = []
    for use in (
        lambda: create(model="policy", input="b", previous_response_id=response_id),
        lambda: create(model="policy", input=reference),
        lambda: client.responses.retrieve(response_id),
        lambda: client.responses.delete(response_id),
    ):
        with pytest.raises(openai.APIStatusError) as refused:
            use()
        found.append((refused.value.status_code, refused.value.code))
    return found


def ids(response):
    return response.id, response.output[0].id


UNKNOWN = [(400, "previous_response_not_found"), (400, "not_found"), *[(404, "not_found")] * 2]


def test_what_is_unknown_unstored_deleted_or_anothers_is_refused_alike(site):
    attempt = site.attempt(scripted("Hi"))
    other, client = attempt.another(), attempt.client
    theirs, unstored, deleted = respond(other), respond(attempt, store=False), respond(attempt)
    client.responses.delete(deleted.id)
    for names in (("resp_1", "msg_1"), *map(ids, (theirs, unstored, deleted))):
        assert refusals(client, *names) == UNKNOWN
    assert other.client.responses.retrieve(theirs.id) == theirs
    assert attempt.finish().reward == 1


def test_a_served_response_belongs_to_its_key(site):
    url = site.serve(scripted("Hi"))
    mine, theirs = site.client(url, "mine"), site.client(url, "theirs")
    response = mine.responses.create(model="m", input="hello")
    assert refusals(theirs, *ids(response)) == UNKNOWN
    assert mine.responses.create(model="m", input="b", previous_response_id=response.id).output


def test_a_response_that_has_not_ended_is_unknown_and_no_fault(site):
    attempt = site.attempt(scripted(["Hi", pause := Pause()]))
    name = next(events := respond(attempt, stream=True)).response.id
    assert refusals(attempt.client, name, "msg_1") == UNKNOWN
    pause.over.set()
    assert [*events][-1].response == attempt.client.responses.retrieve(name)
    assert attempt.finish().reward == 1


@pytest.mark.parametrize("way", ["chained", "references", "retrieved"])
def test_state_that_another_attempt_pushed_out_is_never_scored(site, way):
    store = ResponseStore(is_loss_a_fault=True, max_bytes=8000)
    attempt = site.attempt(scripted("Hi"), responses=store)
    greedy, first = attempt.another(), respond(attempt)
    for number in range(4):
        respond(greedy, f"{number} words" * 200)
    with pytest.raises(openai.InternalServerError) as lost:
        if way == "retrieved":
            attempt.client.responses.retrieve(first.id)
        respond(attempt, **WAYS[way](first))
    assert (lost.value.code, store.size <= 8000) == ("state_lost", True)
    assert (attempt.finish(0.0).reward, greedy.finish().reward) == (None, 1)


def test_in_serving_what_was_pushed_out_has_expired():
    own = ResponseStore(max_bytes=3000).of("key")
    names = [own.new_id() for _ in range(9)]
    for name in names:
        own.keep({"id": name}, [{"role": "user", "content": name}])
    assert own.conversation(names[0]) is None
    assert own.conversation(names[-1]) == [{"role": "user", "content": names[-1]}]


@pytest.mark.parametrize("is_chained", [True, False])
def test_each_turn_adds_only_itself_to_the_state(site, is_chained):
    attempt = site.attempt(scripted("Hi"), responses=(store := ResponseStore()))
    said, response, growth = [], None, []
    for _ in range(8):
        before, new = store.size, [{"role": "user", "content": "word " * 100}]
        earlier = {"previous_response_id": response.id} if is_chained and response else {}
        response = respond(attempt, new if is_chained else said + new, **earlier)
        said += [*new, *response.output]
        growth.append(store.size - before)
    assert len(attempt.calls[-1].messages) == 15
    assert growth[-1] == growth[1] > 500


def test_references_cannot_multiply_a_body_past_its_limit(site, monkeypatch):
    monkeypatch.setattr("etude.gateway.apis.items.MAX_BODY_BYTES", 1000)
    attempt = site.attempt(scripted("Hi"))
    references = [{"id": respond(attempt).output[0].id}] * 50
    assert attempt.post("responses", json={"input": references}).status_code == 413
