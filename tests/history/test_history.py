import multiprocessing

import pytest

from etude.history.backup import back_up, merge_backup
from etude.history.folder import History
from etude.schema.errors import Damaged


@pytest.fixture
def history(tmp_path):
    return History(tmp_path / "history")


def count(history, key, tasks="abc", anew=True):
    return history.count_try(key, "version", list(tasks), anew=anew)


def test_tries_are_counted_until_none_of_their_tasks_is_left(history):
    assert [count(history, key) for key in "123"] == [1, 2, 3]
    assert count(history, "4", "abcd") == 4
    assert count(history, "5", "defg") == 2
    assert count(history, "6", "xyz") == 1


def test_a_try_counts_again_only_if_it_was_decided_and_is_evaluated_anew(history):
    assert [count(history, "1"), count(history, "1")] == [1, 1]
    history.add("refused", "version", try_key="1")
    assert [count(history, "1", anew=False), count(history, "1"), count(history, "1")] == [1, 2, 2]


def test_a_history_that_is_locked_can_be_opened_again_by_its_holder(history):
    with history.locked():
        assert count(History(history.folder), "1") == 1


def count_ten(folder, name):
    return [count(History(folder), f"{name}{number}") for number in range(10)]


def test_experiments_side_by_side_never_share_a_try(history):
    with multiprocessing.get_context("fork").Pool(3) as pool:
        numbers = pool.starmap(count_ten, [(history.folder, name) for name in "abc"])
    assert sorted(number for some in numbers for number in some) == list(range(1, 31))


def test_a_backup_moves_a_history_forward_and_never_back(history, tmp_path, caplog):
    for key in "12":
        count(history, key)
        back_up(history, tmp_path / key)
    clone = History(tmp_path / "clone")
    for key in "121":
        merge_backup(clone, tmp_path / key)
    assert clone.events() == history.events()
    assert "Warning" not in caplog.text
    assert count(clone, "the clone's") == 3
    count(history, "3")
    back_up(history, tmp_path / "3")
    merge_backup(clone, tmp_path / "3")
    assert clone.events()[-1].key == "the clone's"
    assert clone.events()[:-1] == history.events()


def test_a_record_that_came_with_no_event_reaches_a_clone(history, tmp_path):
    count(history, "1")
    clone = History(tmp_path / "clone")
    for name in ("records/first.json", "records/second.json"):
        history.update(name, run=name)
        back_up(history, tmp_path / "backup")
        merge_backup(clone, tmp_path / "backup")
        assert clone.read(name) == {"run": name}


def test_half_a_backup_is_not_taken(history, tmp_path):
    count(history, "1")
    back_up(history, tmp_path / "backup")
    next((tmp_path / "backup/test_sets").iterdir()).unlink()
    with pytest.raises(Damaged, match=r"backup .*`dvc pull --force`"):
        merge_backup(clone := History(tmp_path / "clone"), tmp_path / "backup")
    assert not clone.events()


@pytest.mark.parametrize("content", ['{"events": [', "[]", '{"events": [{"kind": "tried"}]}'])
def test_a_damaged_history_is_never_taken_for_an_empty_one(history, content):
    count(history, "1")
    (history.folder / "events.json").write_text(content)
    with pytest.raises(Damaged, match=r"events\.json"):
        count(history, "2")
