"""The formats and encodings in which Excel and Notepad save, and JSON as services export it."""

import codecs
import json

import pytest

from etude.data import json_rows
from etude.data.files import read_file
from etude.schema.errors import Ambiguous, Malformed, NotEnoughData, Unsupported
from etude.schema.text import read_text

TASKS = [{"question": "One and one?", "answer": "2"}, {"question": "Half; of 1?", "answer": "50%"}]
TABBED = 'question\tanswer\nOne and one?\t2\n"Half; of 1?"\t50%\n'
SAVED = {
    "windows.txt": TABBED.replace("\n", "\r\n").encode(),
    "macintosh.txt": TABBED.replace("\n", "\r").encode(),
    "dos.csv": TABBED.replace("\t", ",").replace("\n", "\r\n").encode() + b"\x1a",
    "unicode.txt": TABBED.encode("utf-16"),
    "t.prn": b"Tasks   March\r\n\r\nquestion      answer\r\nOne and one?         2\r\n"
    b"Half; of 1?        50%\r\n\r\nSource: a book that we all know\r\n",
    "t.dif": b'TABLE\r\n0,1\r\n"EXCEL"\r\nVECTORS\r\n0,3\r\n""\r\nTUPLES\r\n0,2\r\n""\r\n'
    b'DATA\r\n0,0\r\n""\r\n-1,0\r\nBOT\r\n1,0\r\n"question"\r\n1,0\r\n"answer"\r\n'
    b'-1,0\r\nBOT\r\n1,0\r\n"One and one?"\r\n0,2\r\nV\r\n'
    b'-1,0\r\nBOT\r\n1,0\r\n"Half; of 1?"\r\n0,50%\r\nV\r\n-1,0\r\nEOD\r\n',
    "t.slk": b"ID;PWXL;N;E\r\nP;PGeneral\r\nP;P0%\r\nP;FCalibri;M220\r\nF;P0;DG0G8;M300\r\n"
    b'B;Y3;X2;D0 0 2 1\r\nC;Y1;X1;K"question"\r\nC;X2;K"answer"\r\nC;Y2;X1;K"One and one?"\r\n'
    b'C;X2;K2;E1+1\r\nC;Y3;X1;K"Half;; of 1?"\r\nF;P1;F%0G;X2\r\nC;K0.5\r\nE\r\n',
}


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return [row.values for row in read_file(folder / name)]


@pytest.mark.parametrize("name", SAVED)
def test_each_of_excels_text_formats_is_read(tmp_path, name):
    assert read(tmp_path, name, SAVED[name]) == TASKS


def test_formatted_text_parts_a_number_from_the_text_that_touches_it(tmp_path):
    content = b"id question     Right answer\n  1Is it red?   yes\n 12Is it a cat? no\n"
    assert read(tmp_path, "t.prn", content) == [
        {"id": "1", "question": "Is it red?", "right_answer": "yes"},
        {"id": "12", "question": "Is it a cat?", "right_answer": "no"},
    ]


@pytest.mark.parametrize(
    ("name", "content", "kind", "message"),
    [
        ("t.prn", b"question  answer\nOne and on       2\n", Ambiguous, "line 2: "),
        ("t.dif", SAVED["t.dif"][:-12], Malformed, "DIF"),
        (
            "t.dif",
            SAVED["t.dif"].replace(b"0,2\r\nV", b"0,0\r\nERROR"),
            Malformed,
            "row 2: a cell holds an",
        ),
        ("t.slk", SAVED["t.slk"][:-3], Malformed, "SYLK"),
        ("t.slk", SAVED["t.slk"].replace(b"K2", b"K#N/A"), Malformed, "row 2: .*#N/A"),
        ("t.slk", SAVED["t.slk"].replace(b"One", b"\x1bNBe"), Malformed, "row 2: .*encoding"),
        ("t.slk", SAVED["t.slk"].replace(b"One ", b"One\n"), Malformed, "row 2: .* is cut off"),
        ("t.xls", b"", Unsupported, "Excel 97-2003"),
        ("t.ods", b"", Unsupported, "OpenDocument"),
        ("t.xml", b"", Unsupported, "XML Spreadsheet 2003"),
        ("t.htm", b"", Unsupported, "web page"),
        ("t.csv", b"a\n1\0\n", Malformed, "line 2 .*NUL"),
    ],
)
def test_a_format_that_loses_what_was_typed_is_refused(tmp_path, name, content, kind, message):
    with pytest.raises(kind, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_unicode_is_read_with_or_without_its_mark(tmp_path, encoding, mark):
    (tmp_path / "t.txt").write_bytes(f"{mark}Zoë 質問 🙂\r\n".encode(encoding))
    assert read_text(tmp_path / "t.txt") == "Zoë 質問 🙂\n"


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "cp437", "cp850", "cp1250", "gbk"])
@pytest.mark.parametrize(("start", "end"), [(b"", "\r\n"), (b"", "\r"), (codecs.BOM_UTF8, "\n")])
def test_a_code_page_is_never_guessed(tmp_path, encoding, start, end):
    content = end.join(["name", *["Ann"] * 4000, "José", ""]).encode(encoding)
    with pytest.raises(Malformed, match=r"line 4002: .*'CSV UTF-8'"):
        read(tmp_path, "t.csv", start + content)


@pytest.mark.parametrize(
    "whole",
    [
        {"tasks": TASKS},
        {"aufgaben": TASKS},
        {"version": 2, "task": "sums", "tags": ["a", "b"], "data": TASKS, "meta": {"n": 2}},
        {"authors": [{"name": "Ann"}], "set": TASKS},
        {"ok": True, "response": {"items": TASKS}},
    ],
    ids=lambda whole: ",".join(whole),
)
def test_json_may_wrap_its_tasks(tmp_path, whole):
    assert read(tmp_path, "t.json", json.dumps(whole, indent=1).encode()) == TASKS


def test_a_wrapper_may_be_larger_than_a_task(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_TASK_CHARACTERS", 60)
    assert read(tmp_path, "t.json", json.dumps({"data": TASKS * 50}).encode()) == TASKS * 50


@pytest.mark.parametrize(
    "task",
    [
        {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"type": "function"}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]},
        {"prompt": [{"role": "user", "content": "Hi"}], "completion": [{"role": "assistant"}]},
        {"question": "Which?", "choices": [{"text": "a"}, {"text": "b"}]},
        {"question": "How much?", "items": [{"price": 1}, {"price": 2}]},
        {"city": "Oslo", "values": [1, 2]},
    ],
    ids=lambda task: ",".join(task),
)
def test_one_task_that_holds_a_list_is_no_wrapper(tmp_path, task):
    assert read(tmp_path, "t.jsonl", json.dumps(task).encode()) == [task]


@pytest.mark.parametrize(
    ("whole", "kind", "message"),
    [
        ({"train": TASKS, "test": TASKS}, Ambiguous, "'train', 'test'"),
        ({"prompt": "Add.", "examples": TASKS}, Ambiguous, "'examples' .*'prompt'"),
        ({"question": ["a", "b"], "answer": [1, 2]}, Ambiguous, "orient='records'"),
        (
            {"question": {"0": "a", "1": "b"}, "answer": {"0": 1, "1": 2}},
            Ambiguous,
            "orient='records'",
        ),
        ({"tasks": dict(zip("ab", TASKS, strict=True))}, Ambiguous, "orient='records'"),
        ({"columns": ["a"], "data": [[1], [2]]}, Malformed, "item 1 of 'data': "),
        ({"questions": ["Why?", "How?"]}, Malformed, "item 1 of 'questions': "),
        ({"tasks": []}, NotEnoughData, r"t\.json"),
    ],
)
def test_an_object_whose_tasks_are_unclear_is_refused(tmp_path, whole, kind, message):
    with pytest.raises(kind, match=message):
        read(tmp_path, "t.json", json.dumps(whole).encode())
