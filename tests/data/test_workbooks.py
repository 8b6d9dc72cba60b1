import datetime

import openpyxl
import pytest

from etude.config.settings import DataSettings
from etude.data.dataset import read_rows
from etude.schema.errors import Ambiguous, Malformed, UnknownName


def read(folder, book, **settings):
    book.save(folder / "t.xlsx")
    return [row.values for row in read_rows(DataSettings(path="t.xlsx", **settings), folder)]


def book_with(value, layout=None):
    book = openpyxl.Workbook()
    book.active.append(["question", "answer", "note"])
    book.active.append(["Why?", value])
    if layout:
        book.active["B2"].number_format = layout
    return book


@pytest.mark.parametrize(
    ("value", "layout", "text"),
    [
        ("007", "@", "007"),
        (7, "000", "007"),
        (7.0, None, "7"),
        (1200, None, "1200"),
        (-1000, "#,##0", "-1,000"),
        (2.5, "0.00", "2.50"),
        (2.125, "0.0", "2.125"),
        (0.07, "0%", "7%"),
        (0.07, "0%_)", "7%"),
        (7, r"0\%", "7%"),
        (1000, "#,##0.00_);[Red](#,##0.00)", "1,000.00"),
        ("one_x000D_\ntwo", None, "one\ntwo"),
        (0.1 + 0.2, None, "0.3"),
        (1e-7, None, "0.0000001"),
        (123456789012345, None, "123456789012345"),
        (True, None, "TRUE"),
        (None, None, ""),
        (datetime.date(2026, 1, 2), "dd/mm/yyyy", "2026-01-02"),
        (datetime.datetime(2026, 1, 2, 3, 4), None, "2026-01-02 03:04:00"),
        (datetime.time(9, 30), None, "09:30"),
    ],
)
def test_a_cell_is_the_text_that_was_typed(tmp_path, value, layout, text):
    expected = {"question": "Why?", "answer": text, "note": ""}
    assert read(tmp_path, book_with(value, layout)) == [expected]


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ("=1+1", "has a formula with no result"),
        ("#DIV/0!", "holds the error #DIV/0!"),
        (1234567890123456789, "has more than the 15 digits"),
    ],
)
def test_a_cell_whose_value_is_lost_is_refused(tmp_path, value, problem):
    with pytest.raises(Malformed, match=f"t.xlsx, row 2: .*B2 .*{problem}"):
        read(tmp_path, book_with(value))


def test_a_number_that_is_shown_as_a_code_is_refused(tmp_path):
    with pytest.raises(Malformed, match=r"B2 .*code"):
        read(tmp_path, book_with(21340001, r"00000\-0000"))


def test_one_of_several_sheets_must_be_named(tmp_path):
    book = book_with("1")
    for row in (["question"], ["How?"]):
        (book["More"] if "More" in book else book.create_sheet("More")).append(row)
    with pytest.raises(Ambiguous, match="Sheet, More"):
        read(tmp_path, book)
    assert read(tmp_path, book, name="More") == [{"question": "How?"}]
    with pytest.raises(UnknownName, match=r"'mor'.*'More'"):
        read(tmp_path, book, name="mor")
