"""Rows that went through Arrow keep their own nested fields, and gain no others'."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from etude.config.settings import DataSettings
from etude.data.dataset import read_rows, rows_of
from etude.data.examples.reading import to_example
from etude.data.rows import to_row


def row(name, arguments, **schema):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    properties = {key: {"description": f"The {key}."} for key in arguments}
    tool = {"name": name, "parameters": {"type": "object", "properties": properties, **schema}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    return {"messages": [{"role": "user", "content": name}, reply], "tools": [tool]}


ROWS = [
    row("dim", {"level": 3, "lamp": {"number": 1}}),
    row("dim", {"level": 4}),
    row("fill", {"level": 0.5, "lamp": {"oil": "olive"}}),
    row("brew", {"cups": 2, "milk": None}, required=["milk"]),
    row("stop", {}),
]


def from_file(path):
    return read_rows(DataSettings(path=path.name), path.parent)


def from_object(source):
    return rows_of(source)


def parquet(rows, folder):
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    return from_file(folder / "rows.parquet")


def jsonl(rows, folder):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return from_file(folder / "rows.jsonl")


def dataset(rows, folder):
    import datasets

    datasets.Dataset.from_list(rows).save_to_disk(folder / "saved")
    return from_file(folder / "saved")


def frame(rows, folder):
    return from_object(pa.Table.from_pylist(rows).to_pandas())


def jsonl_from_arrow(rows, folder):
    return jsonl(pa.Table.from_pylist(rows).to_pylist(), folder)


def calls_and_tools(rows):
    """Numbers are compared as they are written, since 3 == 3.0."""
    examples = list(map(to_example, rows))
    calls = [example.question.reply["tool_calls"][0]["function"] for example in examples]
    return [json.loads(c["arguments"], parse_float=str) for c in calls], [e.tools for e in examples]


@pytest.mark.parametrize("through", [parquet, dataset, frame, jsonl_from_arrow])
def test_each_call_and_tool_has_its_own_arguments(through, tmp_path):
    wanted = calls_and_tools(to_row("a row", each) for each in ROWS)
    assert calls_and_tools(through(ROWS, tmp_path)) == wanted


@pytest.mark.parametrize("other", ["dim", "fill"])
def test_a_null_that_the_user_wrote_stays(other, tmp_path):
    rows = [row("dim", {"level": 3.0, "room": None}), row(other, {"level": 1.5, "room": "hall"})]
    for found in (jsonl(rows, tmp_path), from_object(pd.DataFrame(rows)), from_object(rows)):
        assert json.dumps([each.values for each in found]) == json.dumps(rows)


@pytest.mark.parametrize("through", [parquet, frame])
def test_a_tasks_objects_of_two_kinds_part_and_a_nullable_field_stays(through, tmp_path):
    tasks = [
        {"expected": {"city": "Bern"}, "about": {"n": 1, "hint": None}, "tags": ["a"], "x": None},
        {"expected": {"seats": 2}, "about": {"n": 2, "hint": "Count."}, "tags": ["b"], "x": "x"},
    ]
    assert json.dumps([each.values for each in through(tasks, tmp_path)]) == json.dumps(tasks)
