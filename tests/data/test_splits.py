import json

import pytest

from etude.collection.sources.base import draw
from etude.config.settings import DataSettings, TaskSettings
from etude.data.fields import family, to_task
from etude.data.rows import Row
from etude.data.splits import make_splits
from etude.history.folder import History
from etude.history.splits import read_split_history, record_splits, record_trained
from etude.schema.errors import MissingValue, NotEnoughData
from etude.schema.records import Task

TASK = TaskSettings(agent="unused:unused", reads={"question": "text"})


def write(path, numbers):
    records = [{"row": row, "question": f"q{n}", "book": n % 41} for row, n in enumerate(numbers)]
    path.write_text(json.dumps(records))


def split_tasks(root, numbers, sizes=(10, 20), **data):
    """As `plan` does, with the folder's history."""
    write(root / "t.json", numbers)
    history, settings = History(root / "history"), DataSettings(path="t.json", **data)
    splits = make_splits(TASK, settings, *sizes, root, read_split_history(history, settings))
    record_splits(history, settings, splits)
    # The `tasks` stage makes them again.
    again = make_splits(TASK, settings, *sizes, root, read_split_history(history, settings))
    assert (again.tasks, again.design) == (splits.tasks, splits.design)
    return splits


def split(root, numbers, **data):
    splits = split_tasks(root, numbers, **data)
    questions = {
        name: [t.fields["question"] for t in tasks] for name, tasks in splits.tasks.items()
    }
    return questions, splits.duplicates


def test_splits_are_disjoint_even_when_the_file_repeats_tasks(tmp_path):
    splits, duplicates = split(tmp_path, [*range(100), *range(50)])
    assert {name: len(tasks) for name, tasks in splits.items()} == {
        "test": 20,
        "val": 10,
        "train": 70,
    }
    assert len({question for tasks in splits.values() for question in tasks}) == 100
    assert duplicates == 50


def test_duplicates_and_tasks_in_two_files_are_reported_with_their_places(tmp_path):
    write(tmp_path / "test.json", range(95, 115))
    splits = split_tasks(tmp_path, [*range(100), 7], test_path="test.json")
    assert [sentence.replace(f"{tmp_path}/", "") for sentence in splits.repeats] == [
        "train tasks that are test tasks too, and are dropped: 5. The first is t.json, line 1, "
        "item 96, which is the same as test.json, line 1, item 1.",
        "train tasks that are duplicates, and are dropped: 1. The first is t.json, line 1, "
        "item 101, which is the same as t.json, line 1, item 8.",
    ]


def test_a_task_is_the_same_in_a_table_and_in_json_whatever_the_case_of_its_names(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps([{"Question": f"q{n}"} for n in range(30)]))
    (tmp_path / "t.csv").write_text("Question\nq0\nq1\nq2\n")
    task = TaskSettings(agent="unused:unused")
    splits = make_splits(task, DataSettings(path="t.json", test_path="t.csv"), 5, 3, tmp_path)
    assert splits.duplicates == 3
    assert {test.fields["Question"] for test in splits.tasks["test"]} == {"q0", "q1", "q2"}
    assert to_task(Row("", {"question": "q0"}), {}, {}).task_id in {
        test.task_id for test in splits.tasks["test"]
    }


def test_splits_follow_the_seed_and_not_the_row_order(tmp_path):
    splits = split(tmp_path, range(100))
    (tmp_path / "history/splits.json").unlink()
    assert split(tmp_path, reversed(range(100))) == splits
    assert split(tmp_path, range(100), seed=1) != splits


@pytest.mark.parametrize("split_by", [None, "book"])
def test_held_out_tasks_follow_a_growing_file_and_no_training_task_joins_them(tmp_path, split_by):
    before, after = (split(tmp_path, range(size), split_by=split_by)[0] for size in (100, 900))
    old = {question for questions in before.values() for question in questions}
    for name in ("test", "val"):
        assert set() < old & {*after[name]} < {*before[name]}
    assert len({*after["test"]} - old) in (17, 18)


def test_a_split_that_grows_with_the_file_takes_the_new_tasks(tmp_path):
    before, after = split(tmp_path, range(100))[0], split(tmp_path, range(200), sizes=(20, 90))[0]
    assert set(before["test"]) < set(after["test"])
    assert sum(int(question[1:]) >= 100 for question in after["test"]) == 45


def test_related_tasks_stay_together_and_all_are_counted(tmp_path):
    for size in (100, 900):
        splits = split_tasks(tmp_path, range(size), split_by="book")
        books = [{task.fields["book"] for task in tasks} for tasks in splits.tasks.values()]
        assert sum(map(len, books)) == 41
        assert sum(map(len, splits.tasks.values())) + splits.unused == size
    assert splits.unused > 100


def test_a_family_is_one_however_its_name_was_typed():
    names = ["Zo\u00eb Ltd", "Zoe\u0308  ltd ", "\uff3ao\u00eb\u00a0LTD", "Zoe Ltd"]
    families = [family(Task("", {"customer": name}), "customer") for name in names]
    assert families[0] == families[1] == families[2] != families[3]


def test_the_relatives_of_a_test_files_tasks_are_not_trained_on(tmp_path):
    write(tmp_path / "test.json", [1000, 1001])
    splits = split_tasks(tmp_path, range(100), split_by="book", test_path="test.json").tasks
    others = {task.fields["book"] for name in ("val", "train") for task in splits[name]}
    assert others == set(range(41)) - {1000 % 41, 1001 % 41}


def test_a_resized_split_leaves_the_other_alone_and_comes_back(tmp_path):
    first = split(tmp_path, range(200))[0]
    for size in (5, 40):
        resized = split(tmp_path, range(200), sizes=(10, size))[0]
        assert (resized["val"], resized["test"][:5]) == (first["val"], first["test"][:5])
    assert split(tmp_path, range(200))[0] == first


def test_what_a_champion_was_trained_on_is_never_held_out(tmp_path):
    trained = {task.task_id for task in split_tasks(tmp_path, range(100)).tasks["train"][:50]}
    record_trained(History(tmp_path / "history"), trained)
    write(tmp_path / "test.json", range(60))
    for edit in ({"seed": 1}, {"sizes": (10, 40)}, {"test_path": "test.json"}):
        tasks = split_tasks(tmp_path, range(100), **edit).tasks
        assert not trained & {task.task_id for task in tasks["test"] + tasks["val"]}
    with pytest.raises(NotEnoughData, match=r"\b50 .*champion"):
        split_tasks(tmp_path, range(100), sizes=(10, 41))


def test_a_new_seed_takes_test_tasks_that_were_never_tried(tmp_path):
    history = History(tmp_path / "history")
    for seed in range(4):
        tasks = [
            task.task_id for task in split_tasks(tmp_path, range(100), seed=seed).tasks["test"]
        ]
        assert history.count_try(str(seed), "v", tasks, anew=True) == 1


@pytest.mark.parametrize(
    ("numbers", "split_by", "kind", "message"),
    [
        (range(100), "bok", MissingValue, "t.json.*'bok'.*'book'"),
        ([*range(0, 41 * 50, 41)], "book", NotEnoughData, "book.*evaluate.val_tasks"),
        (range(41 * 25), "book", NotEnoughData, "test .*book"),
    ],
)
def test_families_that_cannot_be_split_are_refused(tmp_path, numbers, split_by, kind, message):
    with pytest.raises(kind, match=message):
        split(tmp_path, numbers, split_by=split_by)


def test_training_sees_every_task_once_a_pass_wherever_the_cursor_stops():
    pool = list(range(10))
    whole = draw(pool, 0, 0, 20)
    assert sorted(whole[:10]) == sorted(whole[10:]) == pool
    assert whole[:10] != whole[10:]
    assert draw(pool, 0, 0, 7) + draw(pool, 0, 7, 13) == whole != draw(pool, 1, 0, 20)


def test_svamp_is_read_as_it_is(test_data):
    task = TaskSettings(agent="unused:unused", reads={"question": "text", "answer": "number"})
    fields = {"question": "{Body} {Question}", "answer": "{Answer}"}
    data = DataSettings(path="svamp/SVAMP.json", fields=fields)
    splits = make_splits(task, data, 100, 200, test_data)
    read = {t.fields["ID"]: t.fields for tasks in splits.tasks.values() for t in tasks}
    assert len(read) + splits.duplicates == 1000
    for record in json.loads((test_data / data.path).read_text()):
        if found := read.get(record["ID"]):
            assert found["question"] == record["Body"] + " " + record["Question"]
            assert found["answer"] == record["Answer"]
