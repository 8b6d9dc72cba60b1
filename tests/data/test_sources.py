import csv
import datetime
import gzip
import json

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from etude.config.settings import DataSettings
from etude.data.dataset import read_rows
from etude.data.fields import to_task
from etude.data.rows import Row
from etude.schema.errors import (
    Ambiguous,
    InvalidValue,
    Malformed,
    NotEnoughData,
    UnknownName,
    Unloadable,
    Unsupported,
)

RECORDS = [
    {"question": 'Zoë said "hi",\nthen {left} ${x};\u2028', "answer": "007"},
    {"question": "NA", "answer": "1,000"},
]


def read(root, path, **settings):
    return [row.values for row in read_rows(DataSettings(path=path, **settings), root)]


def write_csv(path, encoding="utf-8", top="", header=("question", "answer"), **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        file.write(top)
        csv.writer(file, **dialect).writerows([header, *(r.values() for r in RECORDS), []])


def write_xlsx(path):
    book = openpyxl.Workbook()
    for row in (["Tasks, March"], [], ["Question", "Answer"], *(r.values() for r in RECORDS)):
        book.active.append([*row])
    book.create_sheet("empty")
    book.save(path)


def json_lines(separator="\n"):
    return separator.join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


WRITERS = {
    "plain.jsonl": lambda path: path.write_text(json_lines()),
    "windows.jsonl": lambda path: path.write_bytes(json_lines("\r\n\r\n").encode("utf-8-sig")),
    "array.jsonl": lambda path: path.write_text(json.dumps(RECORDS)),
    "plain.json": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "plain.csv": write_csv,
    "excel.CSV": lambda path: write_csv(path, "utf-8-sig", delimiter=";"),
    "wide.tsv": lambda path: write_csv(path, "utf-16", delimiter="\t"),
    "titled.csv": lambda path: write_csv(path, top="Tasks, March;\n\n", delimiter=";"),
    "hinted.csv": lambda path: write_csv(path, top="sep=:\r\n", delimiter=":"),
    "shouting.csv": lambda path: write_csv(path, header=("QUESTION ", "Answer")),
    "commas.tsv": write_csv,
    "packed.jsonl.gz": lambda path: path.write_bytes(gzip.compress(json_lines().encode())),
    "joined.jsonl": lambda path: path.write_text(json_lines("\n\ufeff")),
    "sheet.xlsx": write_xlsx,
    "plain.parquet": lambda path: pq.write_table(pa.Table.from_pylist(RECORDS), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_values_as_typed(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path, name) == RECORDS


def test_a_line_break_in_a_cell_is_the_same_from_any_system(tmp_path):
    (tmp_path / "t.csv").write_bytes(b'a\r\n"one\r\ntwo"\r\n')
    assert read(tmp_path, "t.csv") == [{"a": "one\ntwo"}]


def test_settings_find_a_field_whatever_its_case_and_spaces():
    row = Row("line 2", {"QUESTION": "Why?", "right_answer": "007"})
    task = to_task(row, {"answer": "{Right answer}"}, {"question": "text", "answer": "text"})
    assert task.fields == {"question": "Why?", "right_answer": "007", "answer": "007"}
    with pytest.raises(Ambiguous, match=r"line 2: 'ID' .*'Id' .*'id'"):
        to_task(Row("line 2", {"ID": 1, "Id": 2}), {}, {"id": "any"})


def test_spaces_after_separators_are_layout_only_if_the_header_has_them(tmp_path):
    for header, value in [("a, b", "2"), ("a,b", " 2")]:
        (tmp_path / "t.csv").write_text(f"{header}\n1, 2\n")
        assert read(tmp_path, "t.csv") == [{"a": "1", "b": value}]


def test_a_dataset_is_read_by_path_name_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "set"
    folder.mkdir()
    (folder / "a.jsonl").write_text(json_lines())
    (folder / "b.jsonl").write_text('{"question": "other", "answer": "x"}')
    (folder / "README.md").write_text(
        "---\nconfigs:\n"
        "- {config_name: main, data_files: [{split: dev, path: a.jsonl}]}\n"
        "- {config_name: extra, data_files: [{split: train, path: b.jsonl}]}\n---\n"
    )
    assert read(tmp_path, "set", name="main", split="dev") == RECORDS
    assert read(tmp_path, "set", name="extra") == [{"question": "other", "answer": "x"}]
    with pytest.raises(Unloadable, match=r"\bdev\b"):
        read(tmp_path, "set", name="main", split="test")


def test_a_saved_dataset_is_read(tmp_path):
    saved = datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS))
    saved.save_to_disk(tmp_path / "saved")
    assert read(tmp_path, "saved") == RECORDS
    with pytest.raises(UnknownName, match=r"'trian'.*'train'"):
        read(tmp_path, "saved", split="trian")


def test_parquet_values_become_json_values(tmp_path):
    record = {"day": datetime.date(2026, 1, 2), "big": 2**62 + 1, "gap": float("nan")}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "t.parquet")
    assert read(tmp_path, "t.parquet") == [{"day": "2026-01-02", "big": 2**62 + 1, "gap": None}]


@pytest.mark.parametrize(
    ("name", "content", "kind", "message"),
    [
        ("t.jsonl", b'{"a": 1}\n\n{"a": }\n', Malformed, "line 3, column 7: "),
        ("t.jsonl", b'{"a": 1}\n"text"\n', Malformed, "line 2: .*object"),
        ("t.jsonl", b'{"a": 1, "a": 2}\n', Malformed, "line 1: .*'a'"),
        ("t.json", b'[{"a": 1}, 2]', Malformed, "item 2: .*object"),
        ("t.json", rb'{"a": "\ud83d"}', Malformed, r"'a' .*\\u"),
        ("t.json", b'[{"a": 1},\n]', Malformed, "line 2, column 1: .*comma"),
        ("t.json", b'{"a": 1, }', Malformed, "line 1, column 10: .*comma"),
        ("t.json", b"// tasks\n[]", Malformed, "line 1, column 1: .*comment"),
        ("t.json", b"```json\n[]\n```", Malformed, "line 1, column 1: .*fence"),
        ("t.json", b" \n", NotEnoughData, "tasks"),
        ("t.csv", b"a,b\n1,2\n\n1,2,3\n", Malformed, r"line 4: 3 .* 2\b"),
        ("t.csv", b"a,b\n1\n", Malformed, r"line 2: 1 .* 2\b"),
        ("t.csv", b'a,b\n1,"2\n3,4\n', Malformed, "line 2: .*CSV"),
        ("t.csv", b"prompt\nSay | cat\nSay | dog\n", Ambiguous, "line 1 .*title"),
        ("t.csv", b"a;price, EUR\nq;1,5\n", Ambiguous, "line 1: .*',' or ';'"),
        ("t.csv", b"a,a\n1,2\n", Ambiguous, "'a'"),
        ("t.csv", b"Right answer,right_answer\n1,2\n", Ambiguous, "'right_answer'"),
        ("t.csv", b"question\nWell, why not?\nYes, but how?\n", Malformed, "line 2: 2 "),
        ("t.csv", b"a\ncaf\xc3\xa9\ncaf\xe9\n", Malformed, "line 3: .*UTF-8"),
        ("t.csv", "a\nвопрос\n".encode("cp1251"), Malformed, "line 2: .*UTF-8"),  # noqa: RUF001
        ("t.csv", "a\n質問です\n".encode("shift_jis"), Malformed, "line 2: .*UTF-8"),
        ("t.json", b'[{"a": 1}\n {"a": 2}]', Malformed, "line 2, column 2: "),
        ("t.json", b'[{"a": 1},', Malformed, "line 1, column 11: "),
        ("t.csv.gz", gzip.compress(b"a\n1\n", mtime=0)[:-4], Malformed, "gzip"),
        ("t.xlsx", b"PK cut short", Malformed, r"\.xlsx"),
        ("t.parquet", b"PAR1 cut short", Malformed, "Parquet"),
        ("t.pdf", b"a", Unsupported, r"\.jsonl"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, name, content, kind, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(kind, match=f"{name}.*{message}"):
        read(tmp_path, name)


def test_a_mapping_joins_text_keeps_types_and_leaves_braces_in_values_alone():
    row = Row("here", {"Body": "{Answer}", "Long name": 2, "Answer": 5.0})
    mapping = {"question": "{Body} {{x}} {Long name}", "answer": "{Answer}", "n": "Long name"}
    fields = to_task(row, mapping, {"question": "text", "answer": "number"}).fields
    assert fields == row.values | {"question": "{Answer} {x} 2", "answer": 5.0, "n": 2}


@pytest.mark.parametrize(
    ("value", "kind"),
    [("1,000", "number"), (True, "number"), ("nan", "number"), (" ", "text"), (None, "any")],
)
def test_a_value_that_the_agent_cannot_use_is_refused(value, kind):
    with pytest.raises(InvalidValue, match=r"line 4: .*'x'"):
        to_task(Row("line 4", {"x": value}), {}, {"x": kind})


def test_spacing_and_the_way_a_number_is_written_do_not_make_another_task():
    def identity(question, answer):
        row = Row("here", {"q": question, "a": answer})
        return to_task(row, {}, {"q": "text", "a": "number"}).task_id

    assert identity("a b", 50) == identity(" a  b", 50.0) == identity("a b\n", "50.00")
    assert identity("a b", 10**40) != identity("a b", 10**40 + 1)
