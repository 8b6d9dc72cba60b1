"""Lays text out in a terminal's cells, with rich. No markup or control character takes effect."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from io import StringIO
from itertools import zip_longest
from typing import TYPE_CHECKING

from etude.schema.text import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

GUTTER = " | "

# They would break a line, or reverse the other columns' part of it.
_DISRUPTIVE = re.compile("[\u2028-\u202e\u2066-\u2069]")


def wrap(text: str, width: int) -> list[str]:
    """Printable lines, broken between words where possible. Indentation is kept."""
    return [line.plain.rstrip(" ") for line in _text(text).wrap(_console(), width, tab_size=4)]


def beside(left: list[str], right: list[str], width: int) -> list[str]:
    """Two columns of wrapped lines. `width` is that of the left one."""
    from rich.cells import set_cell_size

    rows = zip_longest(left, right, fillvalue="")
    return [(set_cell_size(one, width) + GUTTER + other).rstrip() for one, other in rows]


def table(rows: Iterable[Sequence[str]]) -> str:
    """Right-aligned columns, as wide as their text."""
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*map(_text, row))
    for column in grid.columns:
        column.justify = "right"
    lines = _console().render_lines(grid, pad=False)
    return "\n".join("".join(segment.text for segment in line) for line in lines)


def _text(text: str) -> "Text":
    from rich.text import Text

    return Text(_DISRUPTIVE.sub(lambda found: ascii(found[0])[1:-1], printable(text)))


@cache
def _console() -> "Console":
    """A console that is tied to no terminal, so that no text depends on a window."""
    from rich.console import Console

    return Console(file=StringIO(), width=10_000, height=1, force_jupyter=False)
