"""Reads the old text formats that Excel still saves: Formatted Text, DIF and SYLK."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise, takewhile
from pathlib import Path

from etude.data.layout.cells import RawRow
from etude.data.layout.table import LINES_TRIED, find_header, table_rows, without_blanks
from etude.data.rows import Row
from etude.data.workbooks import UnreadableCell, cell_text
from etude.schema.errors import Ambiguous, Malformed
from etude.schema.text import read_text

SAVE_AGAIN = "Save it as an Excel Workbook (.xlsx), or as CSV UTF-8."

_WRAPPED_AT = 240  # Excel moves the rest of a longer line to the end of a .prn file
_MOST_COLUMNS, _MOST_ROWS = 2**14, 2**20  # of a sheet
_SYLK_FIELD = re.compile(r";([A-Z])((?:[^;]|;;)*)")


def read_formatted_text(path: Path) -> Iterator[Row]:
    """Reads columns of fixed widths, each of which starts where its name does."""
    texts = read_text(path).removesuffix("\x1a").split("\n")
    lines = [RawRow(f"{path}, line {n}", [text.strip()]) for n, text in enumerate(texts, 1)]
    if (top := _header_at(texts)) is None:
        values = [line.cells[0] for line in lines if line.filled]
        if any("  " in value for value in values) or all(" " in value for value in values):
            raise Ambiguous(f"{path}: its columns cannot be told apart. {SAVE_AGAIN}")
        return table_rows(lines)
    starts = _column_starts(texts[top], list(takewhile(str.strip, texts[top + 1 :])))
    is_apart = False
    for line, text in zip(lines[top:], texts[top:], strict=True):
        is_apart = is_apart or not line.filled
        if is_apart and "  " not in text.strip():
            continue  # a note, which runs across the columns
        if len(text) >= _WRAPPED_AT or not all(_ends_before(text, at) for at in starts[1:]):
            raise Ambiguous(
                f"{line.place}: a value fills its column, and Formatted Text cuts off what does "
                f"not fit. {SAVE_AGAIN}"
            )
        line.cells = [text[a:b].strip() for a, b in pairwise([0, *starts[1:], len(text)])]
        if any("   " in cell for cell in line.cells):
            raise Ambiguous(f"{line.place}: its columns cannot be told apart. {SAVE_AGAIN}")
    return table_rows(lines, is_padded=True)


def _header_at(texts: list[str]) -> int | None:
    """The header's line number, if the table has several columns."""
    lines = [RawRow("", re.split("  +", text.strip())) for text in texts[:LINES_TRIED]]
    for line in lines:
        if (words := RawRow("", line.cells[0].split())).usual_names == len(words.cells):
            line.cells[:1] = words.cells
    if not (filled := without_blanks(lines)):
        return None
    # A number touches the text to its right, so a row may show fewer values than its header.
    choices = [filled[find_header(filled).at], *(line for line in filled[:5] if line.is_apart)]
    header = max(choices, key=lambda line: (line.usual_names, line.is_names, line.width))
    at = next(at for at, line in enumerate(lines) if line is header)
    return at if header.width > 1 else None


def _column_starts(header: str, rows: list[str]) -> list[int]:
    words = list(re.finditer(r"\S+", header))
    starts = [words[0].start()]
    ends = [*(word.start() for word in words[2:]), None]
    for (before, word), end in zip(pairwise(words), ends, strict=True):
        at = word.start()
        # One space may also part two words of a name.
        if at - before.end() > 1 or (
            all(_ends_before(row, at) for row in rows)
            and any(row[starts[-1] : at].strip() and row[at:end].strip() for row in rows)
        ):
            starts.append(at)
    return starts


def _ends_before(text: str, at: int) -> bool:
    """Whether the value to the left is whole. A number is set against its column's right edge."""
    is_number = re.search(r"(^|\s)[-$€£(]?\d[\d.,/:%-]*$", text[:at])
    return not text[at - 1 : at].strip() or bool(is_number and not text[at : at + 1].isdigit())


def read_dif(path: Path) -> Iterator[Row]:
    """Reads DIF, where each cell is two lines: its type with its number, and then its text."""
    _, _, data = read_text(path).partition('\nDATA\n0,0\n""\n')
    cells = re.finditer(r'(-1|0|1),(.*)\n(?:"((?s:.*?))"|(.*))(?:\n(?=(?:-1|0|1),)|\s*\Z)', data)
    lines: list[RawRow] = []
    for kind, number, text, word in (cell.groups() for cell in cells):
        if kind == "-1" and word == "EOD":
            return table_rows(lines, is_padded=True)
        if kind == "-1" or not lines:
            lines.append(RawRow(f"{path}, row {len(lines) + 1}", []))
        elif kind == "1":
            lines[-1].cells.append(word if text is None else text.replace('""', '"'))
        else:
            lines[-1].cells.append(word if word in ("TRUE", "FALSE") else number)
            if word not in ("V", "TRUE", "FALSE"):
                lines[-1].fault = f"{lines[-1].place}: a cell holds an error. Fix its formula."
    raise Malformed(f"{path}: not a whole DIF file. {SAVE_AGAIN}")


def read_sylk(path: Path) -> Iterator[Row]:
    """Reads SYLK, where a P line lists a number format, F gives one to cells, and C is a value."""
    records = read_text(path).removesuffix("\x1a").strip().split("\n")
    layouts: list[str] = []
    layout_of: dict[tuple[int, int], str] = {}  # by row and column, with 0 for all of them
    values: dict[int, dict[int, str]] = defaultdict(dict)
    row = column = 1
    try:
        if not records[0].startswith("ID;") or records[-1] != "E":
            raise ValueError
        for record in records:
            fields = {key: text.replace(";;", ";") for key, text in _SYLK_FIELD.findall(record)}
            if record.startswith("P;P"):
                layouts.append(fields["P"])
            elif record.startswith(("C;", "F;")):
                row, column = int(fields.get("Y", row)), int(fields.get("X", column))
                if not (0 < row <= _MOST_ROWS and 0 < column <= _MOST_COLUMNS):
                    raise ValueError
                if record[0] == "C" and "K" in fields:
                    values[row][column] = fields["K"]
                elif record[0] == "F" and "P" in fields and "D" not in fields:
                    whole = int(fields.get("R", 0)), int(fields.get("C", 0))
                    layout_of[whole if any(whole) else (row, column)] = layouts[int(fields["P"])]
    except (ValueError, IndexError):
        raise Malformed(f"{path}: not a whole SYLK file. {SAVE_AGAIN}") from None
    lines: list[RawRow] = []
    for row, given in sorted(values.items()):
        if row - 1 not in values:
            lines.append(RawRow("", []))
        lines.append(line := RawRow(f"{path}, row {row}", [""] * max(given)))
        for column, value in given.items():
            places = ((row, column), (row, 0), (0, column))
            layout = next((layout_of[at] for at in places if at in layout_of), "General")
            try:
                line.cells[column - 1] = _sylk_text(value, layout)
            except UnreadableCell as problem:
                line.cells[column - 1] = "0"
                line.fault = f"{line.place}: the cell in column {column} {problem}"
    return table_rows(lines, is_padded=True)


def _sylk_text(value: str, layout: str) -> str:
    from openpyxl.styles.numbers import is_date_format
    from openpyxl.utils.datetime import from_excel

    if value.startswith('"'):
        if not value[1:].endswith('"'):
            raise UnreadableCell(f"is cut off, as by a line break. {SAVE_AGAIN}")
        text = value[1:-1].replace("\x1b :", "\n")
        if "\x1b" in text:
            raise UnreadableCell(f"has a letter in SYLK's own encoding. {SAVE_AGAIN}")
        return text
    if value in ("TRUE", "FALSE"):
        return value
    try:
        number = float(value)
        return cell_text(from_excel(number) if is_date_format(layout) else number, layout)
    except (ValueError, OverflowError):
        raise UnreadableCell(f"holds the error {value}. Fix its formula.") from None
