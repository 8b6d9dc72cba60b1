"""The size of a test that nobody has set."""

import json

import pytest

from etude.config.settings import DataSettings, TaskSettings
from etude.data.splits import make_splits
from etude.history.folder import History
from etude.history.splits import read_split_history, record_splits, record_trained


@pytest.fixture
def split(tmp_path):
    history = History(tmp_path / "history")

    def make(count, size=None, promotes=False, **data):
        (tmp_path / "tasks.json").write_text(json.dumps([{"n": n} for n in range(count)]))
        data = DataSettings(path="tasks.json", **data)
        past = read_split_history(history, data)
        splits = make_splits(TaskSettings(agent="none:none"), data, 100, size, tmp_path, past)
        record_splits(history, data, splits)
        record_trained(history, [task.task_id for task in splits.tasks["train"]] * promotes)
        extras = splits.design.extras
        return {task.fields["n"] for task in splits.tasks["test"] if task.task_id not in extras}

    return make


@pytest.mark.parametrize(("count", "size"), [(400, 200), (1999, 200), (2000, 400), (6000, 1000)])
def test_it_is_up_to_a_fifth_of_the_file_and_stays_after_a_promotion(split, count, size):
    first = split(count, promotes=True)
    assert len(first) == size
    assert split(count) == first


def test_it_keeps_the_tasks_of_a_smaller_test(split):
    assert split(2000, 200) < split(2000)


def test_it_does_not_grow_by_taking_the_new_tasks_that_training_needs(split):
    split(3000, 200, promotes=True)
    test = split(3400)
    assert (len(test), sum(n >= 3000 for n in test)) == (200, pytest.approx(24, abs=1))


@pytest.mark.parametrize(("promotes", "kept"), [(False, 0), (True, 200)])
def test_worn_tasks_give_way_to_any_that_were_never_trained_on(split, tmp_path, promotes, kept):
    first, history = split(900, promotes=promotes), History(tmp_path / "history")
    tasks = read_split_history(history, DataSettings()).splits["test"]
    for night in range(30):
        assert night not in (0, 29) or split(900) == first
        history.count_try(str(night), "version", tasks, anew=True)
    second = split(900)
    assert (len(second), len(second & first)) == (200, kept)
    assert split(900) == second


def test_a_file_of_test_tasks_is_used_whole(split, tmp_path):
    (tmp_path / "test.json").write_text(json.dumps([{"n": -n} for n in range(1, 451)]))
    assert len(split(300, test_path="test.json")) == 450


@pytest.mark.parametrize(("supply", "size"), [(9000, 400), (2350, 200)])
def test_a_generator_gives_more_only_if_training_loses_none(tmp_path, supply, size):
    code = f"def generate(split, seed):\n    return ({{'n': n}} for n in range({supply}))\n"
    (tmp_path / f"supply_{supply}.py").write_text(code)
    task = TaskSettings(agent="none:none", generator=f"supply_{supply}.py:generate")
    tasks = make_splits(task, DataSettings(), 100, None, tmp_path).tasks
    assert (len(tasks["test"]), len(tasks["train"])) == (size, 2000)
