"""Rows of text cells under a header, from a CSV file or a sheet."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from etude.data.rows import Row, plain_name, to_row
from etude.schema.errors import InputError

log = logging.getLogger(__name__)

_MOST_TITLES = 10
# A header that is not the first line must look like one, or a task could be taken for it.
_NAME = re.compile(r"(?=.*[^\W\d])\w[\w .()/#%-]{0,39}")


class Line(NamedTuple):
    place: str
    cells: list[str]

    @property
    def width(self) -> int:
        return max((at for at, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


def count_titles(lines: list[Line]) -> int:
    """How many lines of one cell stand above a header of several. `lines` has no blank ones."""
    for count, line in enumerate(lines[: _MOST_TITLES + 1]):
        if line.width > 1:
            names = filter(None, map(str.strip, line.cells))
            return count if all(map(_NAME.fullmatch, names)) else 0
    return 0


def grid_rows(given: Iterable[Line], *, is_padded: bool = False) -> Iterator[Row]:
    """`is_padded` where a line may leave out its last cells because they are empty."""
    lines = (line for line in given if line.width)
    first = list(islice(lines, _MOST_TITLES + 1))
    titles = count_titles(first)
    for title in first[:titles]:
        log.warning("Warning: %s is taken for a title, and left out.", title.place)
    if not first:
        return
    header, names = first[titles], _names(first[titles])
    for line in chain(first[titles + 1 :], lines):
        cells = line.cells + [""] * (len(names) - len(line.cells)) * is_padded
        if len(cells) < len(names) or line.width > len(names):
            raise InputError(
                f"{line.place}: {len(cells)} values under a header of {len(names)}. The header "
                "must name every column, and a value that holds the separator must be in quotes."
            )
        # Files that were joined repeat their header.
        if len(names) == 1 or line.cells != header.cells:
            yield to_row(line.place, dict(zip(names, cells, strict=False)))


def _names(header: Line) -> list[str]:
    cells = header.cells[: header.width]
    names = [plain_name(cell) or f"column_{at}" for at, cell in enumerate(cells, 1)]
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise InputError(f"{header.place}: two columns are named '{name}'. Rename one.")
    return names
