"""CSV files, whatever separates their values."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TextIO

from etude.data.grids import Line, count_titles, grid_rows
from etude.data.rows import Row
from etude.schema.errors import InputError
from etude.schema.limits import MAX_TASK_CHARACTERS, TASK_TOO_LARGE
from etude.schema.text import open_text

_SEPARATORS = ",;\t|"
_EXCELS_HINT = re.compile(r"sep=(.)\s*")
_LINES_TRIED = 50


def read_delimited(path: Path, usual: str) -> Iterator[Row]:
    """`usual` separates the values of a file whose header shows no other separator."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TASK_CHARACTERS))
    with open_text(path) as file:
        if hint := _EXCELS_HINT.fullmatch(file.readline(16)):
            yield from grid_rows(islice(_lines(path, file, hint[1]), 1, None))
            return
        separator = _choose_separator(path, file, usual)
        titles, lines = _start(path, file, separator)
        header = lines[0] if lines else Line("", [])
        if len(titles) == 1 and _may_be_a_name(titles[0], header):
            raise InputError(
                f"{titles[0].place} may be a title, or the name of the only column. Remove a "
                f"title, or put each value that holds {separator!r} in quotes."
            )
        # If the header has a space after each separator, such spaces are layout and not data.
        is_spaced = header.width > 1 and all(c[:1] == " " for c in header.cells[1 : header.width])
        yield from grid_rows(_lines(path, file, separator, is_spaced))


def _choose_separator(path: Path, file: TextIO, usual: str) -> str:
    fits = {choice: _fit(path, file, choice) for choice in usual + _SEPARATORS}
    best, *others = (choice for choice, fit in fits.items() if fit == max(fits.values()))
    if others and fits[best][0] and best != "\t":
        raise InputError(
            f"{path}, line 1: either {best!r} or {others[0]!r} could separate the values. Say "
            f"which in a new first line, such as sep={others[0]}"
        )
    return best


def _may_be_a_name(title: Line, header: Line) -> bool:
    """One word, above what may be a sentence."""
    name, *padding = title.cells
    is_prose = any(cell[:1] == " " for cell in header.cells[1:])
    return not padding and name.isidentifier() and (name.islower() or is_prose)


def _fit(path: Path, file: TextIO, separator: str) -> tuple[bool, bool, int, int]:
    """More is better: a header of several columns, and lines that agree with it."""
    titles, lines = _start(path, file, separator)
    if not lines or (width := lines[0].width) < 2:
        return False, False, 0, 0
    agree = all(line.width <= width <= len(line.cells) for line in lines)
    return agree and len(lines) > 1, not titles, -len(titles), width


def _start(path: Path, file: TextIO, separator: str) -> tuple[list[Line], list[Line]]:
    """The titles, and the first lines after them."""
    lines: list[Line] = []
    with suppress(InputError):
        for line in islice(_lines(path, file, separator), _LINES_TRIED):
            lines += [line] if line.width else []
    count = count_titles(lines)
    return lines[:count], lines[count:]


def _lines(path: Path, file: TextIO, separator: str, is_spaced: bool = False) -> Iterator[Line]:
    number, size = 1, 0

    def texts() -> Iterator[str]:
        nonlocal size
        while text := file.readline(MAX_TASK_CHARACTERS + 1):
            if (size := size + len(text)) > MAX_TASK_CHARACTERS:
                raise InputError(f"{path}, line {number}: a quote is open, or {TASK_TOO_LARGE}.")
            # A line break in a value must not depend on which system saved the file.
            yield text.rstrip("\r\n").removeprefix("\ufeff") + "\n"

    file.seek(0)
    reader = csv.reader(texts(), delimiter=separator, strict=True, skipinitialspace=is_spaced)
    try:
        for cells in reader:
            yield Line(f"{path}, line {number}", cells)
            number, size = reader.line_num + 1, 0
    except csv.Error as error:
        problem = f"not valid CSV: {error}. Check the quotes."
        raise InputError(f"{path}, line {number}: {problem}") from None
