import csv
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.data.files import read_file
from etude.schema.errors import InputError

CELLS = st.text('aé0 ,;|\t"\n{$', max_size=6)
TABLES = st.integers(2, 4).flatmap(
    lambda width: st.lists(st.lists(CELLS, min_size=width, max_size=width), min_size=1, max_size=5)
)
SCRAPS = [
    *(bytes([byte]) for byte in b'{}[]":,;\n\r\t a1\\\0\xe9\xff'),
    b"\xff\xfe",
    b"sep=",
    b"\\ud8",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@given(TABLES, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_table_comes_back_as_it_was_written(folder, table, separator, encoding):
    table = [["x", *row] for row in table]
    names = [f"field{at}" for at in range(len(table[0]))]
    with (folder / "t.csv").open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=separator).writerows([names, *table])
    expected = [dict(zip(names, row, strict=True)) for row in table]
    assert [row.values for row in read_file(folder / "t.csv")] == expected


@given(st.lists(st.sampled_from(SCRAPS)).map(b"".join), st.sampled_from(["t.csv", "t.json"]))
def test_any_bytes_give_tasks_or_a_message(folder, content, name):
    (folder / name).write_bytes(content)
    with suppress(InputError):
        for row in read_file(folder / name):
            assert json.loads(json.dumps(row.values, ensure_ascii=False).encode()) == row.values
