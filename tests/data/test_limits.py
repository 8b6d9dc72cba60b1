import gzip
import json
import tracemalloc

import pytest

from etude import Dataset
from etude.data import json_rows
from etude.data.files import read_file
from etude.schema import text
from etude.schema.errors import Malformed, TooLarge
from etude.schema.limits import MAX_NESTING, MAX_TASK_CHARACTERS

HUGE = 32 * MAX_TASK_CHARACTERS


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


@pytest.mark.parametrize(
    ("name", "start"), [("t.jsonl", '{}\n{"a": "'), ("t.json", '[{},\n{"a": "'), ("t.csv", "a\n")]
)
def test_a_task_past_the_limit_is_refused_without_being_held(tmp_path, name, start):
    (path := tmp_path / name).write_bytes(start.encode() + b"x" * HUGE)
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge, match=rf"{name}, line 2.* 4,194,304 "):
            read_file(path)
        assert tracemalloc.get_traced_memory()[1] < HUGE / 3
    finally:
        tracemalloc.stop()
        path.unlink()


def test_the_limits_hold_to_the_character_and_the_level(tmp_path):
    room = MAX_TASK_CHARACTERS - len('{"a": ""}')
    assert len(Dataset([{"a": "x" * room}, json.loads(nested(MAX_NESTING))])) == 2
    with pytest.raises(TooLarge, match="task 1:"):
        len(Dataset([{"a": "x" * (room + 1)}]))
    for depth in (MAX_NESTING + 1, 100_000):
        (tmp_path / "t.json").write_text(nested(depth))
        with pytest.raises(TooLarge, match=r"line 1: .* 64"):
            read_file(tmp_path / "t.json")


def test_a_task_that_holds_itself_is_refused():
    task = {}
    task["left"] = task["right"] = task
    with pytest.raises(TooLarge, match=r"\b64\b"):
        len(Dataset([task]))


def test_a_packed_file_counts_by_its_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 2**20)
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress(b"{}\n" * 2**20))
    with pytest.raises(TooLarge, match=r"\b1 MiB"):
        read_file(tmp_path / "t.jsonl.gz")


@pytest.mark.parametrize("limit", range(20, 27))
def test_tasks_and_places_are_the_same_wherever_the_window_ends(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(json_rows, "MAX_TASK_CHARACTERS", limit)
    tasks = [{"n": "é" * (n % 9)} for n in range(50)]
    lines = [json.dumps(task, ensure_ascii=False) + " " * (n * 3) for n, task in enumerate(tasks)]
    (path := tmp_path / "t.jsonl").write_text("\n".join(lines))
    assert [(row.place, row.values) for row in read_file(path)] == [
        (f"{path}, line {n}", task) for n, task in enumerate(tasks, 1)
    ]
    path.write_text((good := "".join(lines)) + "{oops")
    with pytest.raises(Malformed, match=f"line 1, column {len(good) + 2}: "):
        read_file(path)
