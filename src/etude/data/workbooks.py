"""Excel's .xlsx files, with each cell as the text that a CSV file of the sheet would hold."""

import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

from etude.data.grids import Line, grid_rows
from etude.data.rows import Row
from etude.schema.errors import InputError, suggest
from etude.schema.text import check_size

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, SyntaxError, TypeError, ValueError)
_EXCELS_DIGITS = 15
_PLAIN_FORMAT = re.compile(r"(?:(?P<commas>#,##)0|(?P<zeros>0+))(?:\.(?P<places>0+))?")
_DECORATION = re.compile(r"[_*].|\[[^\]]*\]")  # padding, colours and currencies
_LITERAL = re.compile(r'\\.|"[^"]*"')
_CODE_FORMAT = re.compile(r'00+[-\\"/ ]+0')


def read_workbook(path: Path, sheet: str | None) -> Iterator[Row]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
        with (
            # Of styles and extensions, which no task needs.
            warnings.catch_warnings(action="ignore"),
            closing(load_workbook(path, read_only=True, data_only=True)) as results,
            closing(load_workbook(path, read_only=True)) as formulas,
        ):
            name = _choose_sheet(path, results, sheet)
            yield from grid_rows(_lines(path, results[name], formulas[name]), is_padded=True)
    except _DAMAGE as error:
        raise InputError(
            f"{path}: not a whole .xlsx file, or one with a password: {error}. Save it again."
        ) from None


def _choose_sheet(path: Path, workbook: Any, wanted: str | None) -> str:
    names = [sheet.title for sheet in workbook.worksheets]
    if wanted is not None:
        if wanted not in names:
            raise InputError(f"{path} has no sheet '{wanted}'. {suggest(wanted, names)}")
        return wanted
    filled = [
        sheet.title
        for sheet in workbook.worksheets
        if sheet.sheet_state == "visible"
        and any(cell.value is not None for row in _cells(sheet) for cell in row)
    ]
    if filled[1:]:
        raise InputError(
            f"{path} has the sheets {', '.join(filled)}. Save the one with the tasks alone, or "
            "name it in data.name if the file is data.path."
        )
    return str((filled or names)[0])


def _cells(sheet: Any) -> Any:
    # Some programs write a wrong size, past which rows would be lost.
    sheet.reset_dimensions()
    return sheet.iter_rows()


def _lines(path: Path, results: Any, formulas: Any) -> Iterator[Line]:
    for number, (row, written) in enumerate(zip(_cells(results), _cells(formulas), strict=True), 1):
        cells = [_text(path, *both) for both in zip(row, written, strict=True)]
        yield Line(f"{path}, row {number}", cells)


def _text(path: Path, cell: Any, written: Any) -> str:
    def refusal(problem: str) -> InputError:
        return InputError(f"{path}, row {written.row}: the cell {written.coordinate} {problem}")

    match cell.value:
        case None if written.data_type == "f" and cell.data_type != "str":
            raise refusal("has a formula with no result. Open the file, and save it again.")
        case None:
            return ""
        case bool(truth):
            return str(truth).upper()
        case int(number) | float(number) if abs(number) >= 10**_EXCELS_DIGITS:
            raise refusal(
                f"has more than the {_EXCELS_DIGITS} digits that Excel keeps of a number. Format "
                "the column as text, and enter it again."
            )
        case int(number) | float(number):
            if shown := _number(Decimal(f"{number:.{_EXCELS_DIGITS}g}"), cell.number_format):
                return shown
            raise refusal("is a number that is shown as a code. Enter it as text.")
        case datetime.datetime() as moment if moment.time() == datetime.time():
            return moment.date().isoformat()
        case datetime.time() as time if not (time.second or time.microsecond):
            return time.isoformat("minutes")
        case str(text) if cell.data_type == "e":
            raise refusal(f"holds the error {text}. Mend its formula.")
    # Excel writes a carriage return so, and openpyxl leaves it.
    return re.sub("_x000D_\n?", "\n", str(cell.value))


def _number(number: Decimal, layout: str) -> str | None:
    """With the zeros, commas or percent sign that the cell shows, but never rounded."""
    layout = _DECORATION.sub("", layout.partition(";")[0])
    digits = _LITERAL.sub("", layout)
    number = (number * (100 if "%" in digits else 1)).normalize()
    shown = _PLAIN_FORMAT.fullmatch(digits.strip(" %"))
    # A code such as 000-00-0000 has zeros and signs that are not in its value.
    if _CODE_FORMAT.match(layout):
        return None
    parts = shown.groupdict("") if shown else dict.fromkeys(("commas", "zeros", "places"), "")
    whole, _, places = format(abs(number), ",f" if parts["commas"] else "f").partition(".")
    sides = [whole.zfill(len(parts["zeros"])), places.ljust(len(parts["places"]), "0")]
    return "-" * (number < 0) + ".".join(filter(None, sides)) + "%" * ("%" in layout)
