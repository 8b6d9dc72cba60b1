"""Fits text to a terminal's cells, of which a character takes none, one or two."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from unicodedata import category, east_asian_width

from etude.schema.display import printable

GUTTER = " | "

_PIECES = re.compile(r" +|[^ ]+")
# They would break a line, or reverse the other column's part of it.
_DISRUPTIVE = re.compile("[\u2028-\u202e\u2066-\u2069]")
_AS_EMOJI = "\ufe0f"  # widens the narrow character before it


def cells(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_cells_of, text))


def wrap(text: str, width: int) -> list[str]:
    """Printable lines, broken between words where possible. Indentation is kept."""
    safe = _DISRUPTIVE.sub(lambda found: ascii(found[0])[1:-1], printable(text))
    return [part for line in safe.split("\n") for part in _parts(line.expandtabs(4), width)]


def beside(left: list[str], right: list[str], width: int) -> list[str]:
    """`width` is that of the left column."""
    rows = zip_longest(left, right, fillvalue="")
    return [(one + " " * (width - cells(one)) + GUTTER + other).rstrip() for one, other in rows]


def _cells_of(character: str) -> int:
    if category(character) in ("Mn", "Me", "Cf"):
        return int(character in (_AS_EMOJI, "\N{SOFT HYPHEN}"))
    return 2 if east_asian_width(character) in "WF" else 1


def _parts(line: str, width: int) -> Iterator[str]:
    part, used = "", 0
    for piece in _PIECES.findall(line.rstrip(" ")):
        for unit in [piece] if cells(piece) <= width else piece:
            if used + (size := cells(unit)) > width and part:
                yield part.rstrip(" ")
                part, used = "", 0
                if piece.startswith(" "):
                    break
            part, used = part + unit, used + size
    yield part
