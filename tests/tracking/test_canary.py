"""A canary's alias and decisions in the model registry, as servers write them."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime

import pytest

from etude.gate.promotion import roll_back
from etude.tracking.mirror import follow_alias, sync
from etude.tracking.registry import RegisteredModel
from tests.tracking.nights import Store

EVIDENCE = {"rated": 120, "slices": {"città": -0.25}}


@pytest.fixture
def passed(nights):
    """The second night's decision, in a history that ends before its promotion."""
    *_, decision, promotion = nights.history.events()
    assert (decision.kind, promotion.kind) == ("passed", "promoted")
    nights.history.update("events.json", events=nights.history.read("events.json")["events"][:-1])
    return decision


@pytest.fixture
def decide(nights, passed):
    def add(kind, share=0.1):
        detail = passed.detail | {"reason": f"It's {kind}.", "share": share}
        detail |= {} if kind == "canary_started" else {"evidence": EVIDENCE}
        return nights.history.add(kind, passed.version, passed.key, **detail)

    add("canary_started")
    return add


def aliases(store):
    found = store.client.get_registered_model("etude").aliases
    return {name: int(number) for name, number in found.items()}


def told(store):
    tags = store.registered()[1].tags
    steps = [json.loads(tags[name]) for name in sorted(tags) if name.startswith("canary.2")]
    return tags["canary.state"], steps


@pytest.mark.parametrize(
    ("end", "champion"), [("promoted", 2), ("canary_rolled_back", 1), ("canary_withdrawn", 1)]
)
def test_the_alias_lasts_while_it_is_live_and_each_decision_is_a_tag(
    end, champion, nights, decide, store, monkeypatch
):
    grew = decide("canary_grew", 0.25)
    assert sync(nights.files)
    assert (aliases(store), told(store)[0]) == ({"champion": 1, "canary": 2}, "live")
    decide(end, 0.25)
    follow_alias(nights.files)
    assert sync(nights.files)
    follow_alias(nights.files)
    state, steps = told(store)
    assert (aliases(store), state) == ({"champion": champion}, end.removeprefix("canary_"))
    assert store.champion() == nights.champion
    assert [step["decision"] for step in steps] == ["started", "grew", state]
    assert datetime.fromisoformat(steps[1].pop("time")).timestamp() == pytest.approx(grew.at, 1e-12)
    assert steps[1] == {
        "decision": "grew",
        "reason": "It's canary_grew.",
        "share": 0.25,
        "evidence": EVIDENCE,
    }
    for name in dir(store.client):
        if name.startswith(("set_", "delete_", "create_", "log_")):
            monkeypatch.setattr(type(store.client), name, None)
    assert sync(nights.files)


def test_a_stale_copy_brings_back_no_canary(nights, decide, store, copy_of_nights):
    clone = copy_of_nights("clone")
    clone.track_with(uri=nights.uri)
    clone.history.update("events.json", **nights.history.read("events.json"))
    decide("canary_rolled_back")
    assert sync(nights.files) and sync(clone.files)
    state, steps = told(store)
    assert (aliases(store), state) == ({"champion": 1}, "rolled_back")
    assert steps[-1]["evidence"] == EVIDENCE


def test_a_rolled_back_canary_is_not_adopted(nights, decide, store, caplog):
    champion = nights.champion
    store.move_alias(2)
    decide("canary_rolled_back")
    follow_alias(nights.files)
    assert (nights.champion, aliases(store)) == (champion, {"champion": 1})
    assert "is put back" in caplog.text


def test_any_change_of_champion_ends_it(nights, decide, passed, store):
    store.move_alias(2)
    sync(nights.files)
    assert (nights.champion, aliases(store)) == (passed.version, {"champion": 2})
    roll_back(nights.history)
    decide("canary_started")
    sync(nights.files)
    assert aliases(store) == {"champion": 1, "canary": 2}
    nights.history.add("rolled_back", nights.champion, to=None)
    sync(nights.files)
    decisions = [step["decision"] for step in told(store)[1]]
    assert (aliases(store), decisions) == ({}, ["started", "promoted", "started", "withdrawn"])


def test_a_read_amid_a_sync_undoes_no_promotion(nights, decide, passed, store, monkeypatch):
    before = RegisteredModel(store.client, "etude").alias()
    decide("promoted")
    sync(nights.files)
    read = RegisteredModel.alias

    def torn(model):
        monkeypatch.undo()
        return replace(before, position=read(model).position)

    monkeypatch.setattr(RegisteredModel, "alias", torn)
    follow_alias(nights.files)
    assert nights.champion == store.champion() == passed.version


def test_servers_sync_at_once(nights, decide, passed, caplog):
    def server(number):
        for step in ("canary_grew", "promoted"):
            if number == 0:
                decide(step)
            follow_alias(nights.files)
            assert sync(nights.files)

    with ThreadPoolExecutor(4) as servers:
        list(servers.map(server, range(4)))
    store = Store(nights.uri)
    assert (aliases(store), nights.promoted[1:]) == ({"champion": 2}, [passed.version])
    assert (len(store.registered()), len(store.runs()), len(told(store)[1])) == (2, 2, 3)
    assert "Warning" not in caplog.text


def test_a_server_outlives_a_plan_that_cannot_be_read(nights, caplog):
    nights.files.plan("track").with_suffix(".full.json").unlink()
    assert not sync(nights.files)
    assert "were not updated" in caplog.text
