"""Rows of text cells under a header, from a text file or a sheet."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from etude.data.layout.asides import tasks_among
from etude.data.layout.headers import LINES_TRIED, find_header, name_columns
from etude.data.layout.lines import Line, tell_left_out, used_columns, without_blanks
from etude.data.rows import Row, to_row
from etude.schema.errors import Ambiguous, Malformed

log = logging.getLogger(__name__)

_GROUP_NAMES = ("topic", "category", "group", "section", "subject")


def grid_rows(given: Iterable[Line], *, is_padded: bool = False) -> Iterator[Row]:
    """`is_padded` where a line may leave out its last cells because they are empty."""
    if not (lines := without_blanks(given)):
        return
    if is_padded:
        width = max(line.width for line in lines[:LINES_TRIED])
        for line in lines:
            line.cells += [""] * (width - len(line.cells))
    at, doubt = find_header(lines)
    if doubt:
        raise Ambiguous(doubt)
    header, body = lines[at], lines[at + 1 :]
    is_plain = all(len(line.filled) == 1 for line in lines[:at])
    tell_left_out(lines[:at], "a title" if is_plain else "a title or a row of group names")
    if len(header.filled) > 1:
        # Files that were joined repeat their header, and its titles.
        repeated = [line.cells for line in lines[: at + 1]]
        body = [line for line in body if line.cells not in repeated]
    tasks = tasks_among(body, set(name_columns(lines, at, used_columns(body, share=0.5))))
    names = name_columns(lines, at, used_columns(tasks, share=0))
    for line in (header, *tasks):
        _check(line, max(names) + 1)
    _tell_of_lost_merges(header, tasks, names)
    for line in tasks:
        yield to_row(line.place, {name: line.cells[column] for column, name in names.items()})


def _check(line: Line, width: int) -> None:
    if line.fault:
        raise Malformed(line.fault)
    if len(line.cells) < width or any(map(str.strip, line.cells[width:])):
        count = min(len(line.cells), max(width, line.width))
        raise Malformed(
            f"{line.place}: {count} values under a header of {width}. The header must name every "
            "column, and a value that holds the separator must be in quotes. Remove any title or "
            "note that is no part of the table."
        )


def _tell_of_lost_merges(header: Line, tasks: Sequence[Line], names: dict[int, str]) -> None:
    """Saved as text, a merged cell leaves its value in its first row, and cannot be told."""
    is_leading = True
    for column, name in names.items():
        values = [text for task in tasks if (text := task.cells[column].strip())]
        is_leading = is_leading and len(values) < len(tasks)
        if (
            (is_leading or name in _GROUP_NAMES)
            and 0 < len(values) < len(tasks)
            and tasks[0].cells[column].strip()
            and all(one != other for one, other in pairwise(values))
        ):
            log.warning(
                "Warning: %s: '%s' is empty in %d of %d tasks. If its cells were merged, repeat "
                "the value in each row, or give the .xlsx file that has them merged.",
                *(header.place, name, len(tasks) - len(values), len(tasks)),
            )
