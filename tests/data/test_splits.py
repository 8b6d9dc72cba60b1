import json

from etude.config.settings import DataSettings, TaskSettings
from etude.data.splits import draw, make_splits

TASK = TaskSettings(agent="unused:unused", reads={"question": "text"})


def split(root, numbers, **data):
    records = [{"row": row, "question": f"q{number}"} for row, number in enumerate(numbers)]
    (root / "t.json").write_text(json.dumps(records))
    splits = make_splits(TASK, DataSettings(path="t.json", **data), 10, 20, root)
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


def test_splits_follow_the_seed_and_not_the_row_order(tmp_path):
    splits = split(tmp_path, range(100))
    assert split(tmp_path, reversed(range(100))) == splits
    assert split(tmp_path, range(100), seed=1) != splits


def test_a_trained_task_is_never_held_out_when_the_file_grows(tmp_path):
    before, after = split(tmp_path, range(100))[0], split(tmp_path, range(300))[0]
    assert set(before["train"]) <= set(after["train"])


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
