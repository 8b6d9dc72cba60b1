"""Reads a table from raw rows: finds its header under any titles, and names the columns."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import Literal, NamedTuple

from etude.data.layout.body import task_rows
from etude.data.layout.cells import PROSE, RawRow, column_kinds, kind, used_columns, warn_left_out
from etude.data.rows import Row, plain_name, to_row
from etude.schema.errors import Ambiguous, Malformed

log = logging.getLogger(__name__)

_GROUP_NAMES = ("topic", "category", "group", "section", "subject")
LINES_TRIED = 60
_MOST_TITLES = 30
_YEAR = re.compile(r"\b20\d\d$")

_Verdict = Literal["yes", "no", "maybe"]


def table_rows(given: Iterable[RawRow], *, is_padded: bool = False) -> Iterator[Row]:
    """The table's tasks. `is_padded` where a line may leave out its last cells if empty."""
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
    warn_left_out(lines[:at], "a title" if is_plain else "a title or a row of group names")
    if len(header.filled) > 1:
        # Files that were joined repeat their header, and its titles.
        repeated = [line.cells for line in lines[: at + 1]]
        body = [line for line in body if line.cells not in repeated]
    tasks = task_rows(body, set(name_columns(lines, at, used_columns(body, share=0.5))))
    names = name_columns(lines, at, used_columns(tasks, share=0))
    for line in (header, *tasks):
        _check(line, max(names) + 1)
    _warn_of_lost_merges(header, tasks, names)
    for line in tasks:
        yield to_row(line.place, {name: line.cells[column] for column, name in names.items()})


def without_blanks(given: Iterable[RawRow]) -> list[RawRow]:
    """The lines that hold something, each marked if it stands apart from the one above."""
    lines: list[RawRow] = []
    is_apart = False
    for line in given:
        if any(map(str.strip, line.cells)):
            line.is_apart, is_apart = is_apart, False
            lines.append(line)
        elif lines and not line.merged:
            is_apart = True
    # Some programs put a blank line after every line.
    if all(line.is_apart for line in lines[1:]):
        for line in lines:
            line.is_apart = False
    return lines


def _check(line: RawRow, width: int) -> None:
    if line.fault:
        raise Malformed(line.fault)
    if len(line.cells) < width or any(map(str.strip, line.cells[width:])):
        count = min(len(line.cells), max(width, line.width))
        raise Malformed(
            f"{line.place}: {count} values under a header of {width}. The header must name every "
            "column, and a value that holds the separator must be in quotes. Remove any title or "
            "note that is no part of the table."
        )


def _warn_of_lost_merges(header: RawRow, tasks: Sequence[RawRow], names: dict[int, str]) -> None:
    """Warns of a column like one of merged cells, which as text keep only their first row."""
    is_leading = True
    for column, name in names.items():
        values = [text for task in tasks if (text := task.cells[column].strip())]
        is_leading = is_leading and len(values) < len(tasks)
        has_gaps = len(values) < len(tasks) and tasks[0].cells[column].strip()
        is_group = is_leading or name in _GROUP_NAMES
        if is_group and has_gaps and all(one != other for one, other in pairwise(values)):
            log.warning(
                "Warning: %s: '%s' is empty in %d of %d tasks. If its cells were merged, repeat "
                "the value in each row, or give the .xlsx file that has them merged.",
                *(header.place, name, len(tasks) - len(values), len(tasks)),
            )


class HeaderPosition(NamedTuple):
    """Where a table's header is."""

    at: int  # how many lines stand above it
    doubt: str = ""  # why it cannot be relied on


def find_header(lines: Sequence[RawRow]) -> HeaderPosition:
    """The first line, unless a later one is clearly the header. `lines` has no blank ones."""
    lines, header = list(lines[:LINES_TRIED]), HeaderPosition(0)
    for at in range(1, min(len(lines), _MOST_TITLES + 1)):
        above, line, below = lines[header.at : at], lines[at], lines[at + 1 :]
        if line.cells == above[0].cells:
            continue
        is_first_of_several = len(line.filled) > 1 and all(len(a.filled) == 1 for a in above)
        verdict = (_follows_titles if is_first_of_several else _outranks)(above, line, below)
        if verdict == "yes":
            header = HeaderPosition(at)
            lines[at] = _with_upper_row(lines[at - 1], line, used_columns(below, share=0.5))
        elif verdict == "maybe" and not header.doubt:
            header = HeaderPosition(at if is_first_of_several else header.at, _doubt(above[0]))
    if not header.doubt and _is_task(lines[header.at], lines[header.at + 1 :]):
        return HeaderPosition(
            header.at,
            f"{lines[header.at].place} looks like a task or a title, and not like a header. Start "
            "the table with a line that names its columns, such as: question",
        )
    return header


def name_columns(lines: Sequence[RawRow], at: int, used: set[int]) -> dict[int, str]:
    """The columns' names by position. A margin, with neither a name nor values, is no column."""
    header = _with_upper_row(lines[at - 1], lines[at], used) if at else lines[at]
    names = {column: plain_name(text) for column, text in header.filled.items()}
    if at and not header.is_apart:
        upper = lines[at - 1].filled
        counts = Counter(names.values())
        for column, name in names.items():
            if counts[name] > 1 and (groups := [upper[c] for c in upper if c <= column]):
                names[column] = plain_name(f"{groups[-1]} {name}")
    for column in sorted(used - set(names)):
        if column in header.merged:
            raise Ambiguous(
                f"{header.place}: the merged cell '{header.merged[column]}' names two columns. "
                "Give each a name of its own."
            )
        if column < max(names):
            names[column] = f"column_{column + 1}"
    [(name, count)] = Counter(names.values()).most_common(1)
    if count > 1:
        raise Ambiguous(
            f"{header.place}: two columns are named '{name}'. Rename one, or remove this line if "
            "it is a title."
        )
    return dict(sorted(names.items()))


def _with_upper_row(upper: RawRow, lower: RawRow, used: set[int]) -> RawRow:
    """The lower row of a header, with the names that are merged down from the upper one."""
    if len(upper.filled) == 1 or lower.is_apart:
        return lower
    pairs = enumerate(zip_longest(upper.cells, lower.cells, fillvalue=""))
    cells = [high if at in used and not low.strip() else low for at, (high, low) in pairs]
    return replace(lower, cells=cells[: max(len(lower.cells), max(used, default=0) + 1)])


def _doubt(top: RawRow) -> str:
    if len(top.filled) == 1:
        return (
            f"{top.place} may be a title, or the name of the only column. Remove a title. Else "
            "name every column, and put each value that holds the separator in quotes."
        )
    return (
        f"{top.place} may be a title, or the header. Remove a title, or the upper row of a header "
        "of two. Else name every column, with no space before a name, and start with a task "
        "that does not look like a header."
    )


def _follows_titles(above: Sequence[RawRow], line: RawRow, below: Sequence[RawRow]) -> _Verdict:
    """Whether a line of several values, under lines of one, is the header.

    If not, the table has one column, and this is a value with a separator in it.
    """
    top, texts = above[0], list(line.filled.values())
    has_more_names = line.usual_names > line.is_spaced * top.usual_names
    if has_more_names and (line.is_names or not line.is_spaced):
        return "yes"
    rows = [row for row in below if len(row.filled) > 1]
    if 2 * len(rows) < len(below) or (above[1:] and not rows):
        return "no"
    is_padded = len(top.cells) >= line.width
    is_names = line.is_names and not (line.is_spaced and kind(texts[-1]) in PROSE)
    word = next(iter(top.filled.values()))
    stands_out = not line.is_spaced and bool(_contrasts(line, rows))
    if len(above) == 1 and word.isidentifier() and not line.is_apart:
        is_name = top.usual_names or (not is_padded and (word.islower() or line.is_spaced))
        if is_name:
            return "maybe" if is_names else "no"
    return "yes" if is_names or stands_out or is_padded else "no"


def _outranks(above: Sequence[RawRow], line: RawRow, below: Sequence[RawRow]) -> _Verdict:
    """Whether `line` is the header, and the lines from the one so far taken for it are titles."""
    top, is_next = above[0], len(above) == 1
    if is_next and line.merged.items() & top.filled.items():
        return "yes"  # a name is merged over both
    if not line.is_names:
        return "maybe" if is_next and _is_cut_title(top, line) else "no"
    words = [len(" ".join(each.filled.values()).split()) for each in (top, line)]
    if len(line.filled) == words[0] == 1 < words[1] and not line.is_apart:
        return "no"  # one word names the only column better than a phrase does
    rows = [row for row in below if len(row.filled) > 1]
    if len(line.filled) == 1 and len(rows) <= len(below) / 2:
        rows = list(below)
    used = used_columns(rows, share=0.5)
    if is_next and _completes(top, line, used):
        return "yes"
    # pandas leaves the first column unnamed.
    needed = used - {min(used)} if len(used) > 1 else used
    if needed - {*line.filled, *(() if is_next else above[-1].filled)}:
        return "no"

    top_names = top.usual_names
    # A name that the rows hold too is a value.
    names = max(0, line.usual_names - max((row.usual_names for row in rows[:3]), default=0))
    is_all_usual = names == len(line.filled)
    contrasts = _contrasts(line, rows)
    is_stark = len(rows) > 1 and used <= _contrasts(line, rows, share=1)
    is_capital = not "".join(top.cells).islower()
    is_title = [_is_title(other, line, needed) for other in above]
    if top_names > names or (top_names == len(top.filled) and not is_title[0]):
        is_odd = (is_all_usual and (is_stark or is_capital)) or (is_title[0] and is_stark)
        return "maybe" if is_next and is_odd else "no"
    if all(is_title) and (names or contrasts or (line.is_apart and not top.is_spaced)):
        return "yes"
    holds_tasks = any("question" in map(kind, other.filled.values()) for other in above[1:])
    if holds_tasks or not (is_next or line.is_apart or names > 1):
        return "no"
    if _recurs(line, [*above[1:], *rows]):
        return "no"
    if names > top_names:
        is_sure = line.is_apart or (is_next and (is_stark or (is_all_usual and is_capital)))
        if is_sure or (is_next and names > 1 and contrasts):
            return "yes"
        return "maybe" if names > 1 or is_all_usual or contrasts else "no"
    is_heading = line.is_apart and is_next and len(used) == 1 and " " in "".join(top.cells).strip()
    is_dated = any(_YEAR.search(text) for at, text in top.filled.items() if at not in contrasts)
    is_set_off = is_next and bool(contrasts) and (line.is_apart or is_dated)
    is_odd = all(is_title) or (not top_names and (is_stark or is_heading or is_set_off))
    return "maybe" if is_odd and rows else "no"


def _recurs(line: RawRow, rows: Sequence[RawRow]) -> bool:
    """Whether a value of it stands again in its column, as a label does and a name does not."""
    values = line.filled.items()
    return any(values & row.filled.items() for row in rows if row.cells != line.cells)


def _is_title(line: RawRow, header: RawRow, needed: set[int]) -> bool:
    """Whether it has a sign of one, such as leaving a needed column with no name."""
    texts = list(line.filled.values())
    return (
        (line.is_spaced and not header.is_spaced)
        or bool(needed - set(line.filled))
        or len(texts) == 1 < len(header.filled)
        or line.width > len(header.cells)
        or (texts[0].endswith(":") and not texts[-1].endswith(":"))
        or len({*texts}) < len(texts)
    )


def _is_cut_title(line: RawRow, following: RawRow) -> bool:
    """Whether it may be a title with commas, such as `Tasks, March 2026`."""
    if not line.is_spaced or following.is_spaced or line.usual_names:
        return False
    has_digit = any(map(str.isdigit, "".join(line.cells)))
    return has_digit or "number" not in map(kind, following.filled.values())


def _completes(upper: RawRow, lower: RawRow, used: set[int]) -> bool:
    """Whether they are the two rows of a header, which fill each other's gaps."""
    if len(upper.filled) == 1 or upper.is_spaced or lower.is_apart:
        return False
    gaps = [used - set(upper.filled), used - set(lower.filled)]
    return all(gaps) and not set.intersection(*gaps)


def _contrasts(line: RawRow, rows: Sequence[RawRow], share: float = 0.6) -> set[int]:
    """The columns in which it has a word above numbers, or a label above sentences."""
    kinds = column_kinds(rows, share)
    return {
        column
        for column, text in line.filled.items()
        if (kinds.get(column) == "number" != kind(text))
        or (kinds.get(column) in PROSE and kind(text) == "label")
    }


def _is_task(line: RawRow, rows: Sequence[RawRow]) -> bool:
    """Whether it holds a sentence, and is in every way like the lines under it."""
    if line.usual_names or _contrasts(line, rows):
        return False
    kinds = column_kinds(rows)
    above_prose = (text for column, text in line.filled.items() if kinds.get(column) in PROSE)
    return any(kind(text) in PROSE and " " in text for text in above_prose)
