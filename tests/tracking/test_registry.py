"""Candidates in the model registry, and the alias between MLflow and the history."""

import shutil

from etude.gate.promotion import roll_back
from etude.tracking.mirror import follow_alias, sync
from tests.tracking.nights import Store


def test_candidates_have_their_lineage_and_the_alias_follows_rollbacks(nights, store):
    first, second = store.registered()
    assert [first.tags["version_id"], second.tags["version_id"]] == nights.promoted
    decision = nights.json("report/decision.json")
    assert second.tags == {
        "version_id": decision["version_id"],
        "name": "v1",
        "parent": nights.promoted[0],
        "data_hash": decision["lineage"]["data_hash"],
        "git_commit": nights.command("git", "rev-parse", "HEAD").strip(),
        "git_dirty": "true",
        "gate.outcome": "passed",
        "gate.reason": decision["reason"],
        "gate.try": "2",
    }
    assert store.champion() == nights.promoted[1]

    nights.track_with(model_name="it's new")
    sync(nights.files)
    assert store.champion("it's new") == nights.promoted[1]
    nights.track_with(model_name=None)

    for expected in (nights.promoted[0], None):
        roll_back(nights.history)
        # The alias is now out of date, as after a sync that failed.
        follow_alias(nights.files)
        assert nights.champion == expected
        sync(nights.files)
        assert nights.champion == store.champion() == expected


def test_a_move_by_hand_is_adopted_once_or_else_put_back(nights, store, caplog):
    first, second = nights.promoted
    for number in (1, 1, 2, 1):
        store.move_alias(number)
        follow_alias(nights.files)
    assert nights.promoted == [first, second, first, second, first]
    roll_back(nights.history)
    follow_alias(nights.files)
    sync(nights.files)
    assert nights.champion == store.champion() == second
    assert "put back" not in caplog.text

    stranger = store.client.create_model_version("etude", str(nights.root))
    store.move_alias(stranger.version)
    follow_alias(nights.files)
    assert "was moved to version 3, and is put back" in caplog.text
    assert nights.champion == store.champion() == second
    store.client.delete_registered_model_alias("etude", "champion")
    sync(nights.files)
    assert "was removed, and is put back" in caplog.text
    assert store.champion() == second


def test_a_clone_adds_no_duplicate_and_a_stale_one_leaves_the_alias(
    nights, store, copy_of_nights, caplog
):
    first, second = nights.promoted
    clone = copy_of_nights("clone")
    clone.track_with(uri=nights.uri)
    written = store.everything()
    sync(clone.files)
    assert store.everything() == written

    roll_back(nights.history)
    sync(nights.files)
    follow_alias(clone.files)
    sync(clone.files)
    assert (clone.champion, store.champion()) == (second, first)
    assert "decisions that this copy lacks" in caplog.text
    store.client.delete_registered_model_tag("etude", "etude.position")
    sync(clone.files)
    assert store.champion() == second


def test_an_older_model_keeps_its_alias_until_there_is_a_champion(nights):
    client = Store(nights.uri).client
    client.create_registered_model("etude")
    client.create_model_version("etude", str(nights.root))
    client.set_registered_model_alias("etude", "champion", "1")
    for _ in range(2):
        roll_back(nights.history)
    shutil.rmtree(nights.history.records)
    sync(nights.files)
    assert int(client.get_registered_model("etude").aliases["champion"]) == 1
