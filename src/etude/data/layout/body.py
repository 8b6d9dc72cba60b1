"""Tells a table's tasks from its totals, notes, headings and units."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from etude.data.layout.cells import PROSE, RawRow, column_kinds, kind, used_columns, warn_left_out
from etude.schema.errors import Ambiguous, InputError

log = logging.getLogger(__name__)

_LINES_SAMPLED = 200
_TOTALS, _NOTE, _UNITS = "a row of totals", "a note or a heading", "a row of units"

_SUM = (
    r"(?:(?:grand|sub|overall)[ -]?)?totals?|sum|average|avg|mean|count|overall|summe|gesamt\w*"
    r"|totale|totaal|totalt|total g[eé]n[eé]ral|suma|summa|razem|итого|всего|合计|总计|合計|합계"
)
_COUNTED = r"(?: (?:tasks|questions|rows|items|points|score|marks|answers|correct))?"
_TOTAL = re.compile(
    rf"(?:{_SUM}){_COUNTED}\.?(?: ?\([^)]*\))?(?: ?[:=] ?(?:\d[^?]{{0,20}})?)?", re.I
)
_LIKE_A_TOTAL = re.compile(rf"(?:{_SUM})(?: [^\W\d]+){{1,3}}:?|(?P<group>.{{1,30}} total)", re.I)
_NOTE_START = re.compile(
    # Not bold text, a hashtag or code, with which a task may start.
    r"(?:\*(?!\*\w.*\*\*.)|#(?!\w| of\b)|[†©]).*$|```\w*$|\(\d+ rows?\b"
    r"|(?:notes?|sources?|n\.?b\.?|remarks?|legend) ?\d*:|[\w ]{1,24}:$"
    r"|(?:exported|generated|printed|prepared|created|(?:last )?updated)(?::| (?:on|by|from|at|\d))"
    r"|confidential\b|page \d|end of (?:report|file|table|list)",
    re.I,
)
_UNIT = re.compile(r"\((?!\d).{1,20}\)|\[(?!\d).{1,20}\]|[-=_:+ ]{3,}")


def task_rows(lines: Sequence[RawRow], columns: set[int]) -> list[RawRow]:
    """The tasks, with merged cells filled in. It warns of other rows, and refuses doubtful ones."""
    table = _Table(lines, columns)
    foot = len(lines)
    while foot and not table.is_ordinary(lines[foot - 1]):
        foot -= 1
    tasks: list[RawRow] = []
    non_tasks: dict[str, list[RawRow]] = defaultdict(list)
    non_task = None
    for at, line in enumerate(lines):
        if (line.is_apart or non_task) and line.is_names and line.usual_names > 1:
            raise Ambiguous(
                f"{line.place} looks like the header of a second table. Keep one table in a file "
                "or a sheet."
            )
        is_foot = at >= foot > 0
        is_apart = is_foot and (line.is_apart or non_task is not None)
        if at == 0 and table.is_units(line):
            non_task = _UNITS
        elif table.is_totals(line, is_foot, is_apart):
            non_task = _TOTALS
        else:
            non_task = _NOTE if table.is_note(line, is_foot, is_apart) else None
        if non_task:
            non_tasks[non_task].append(line)
            table.section.clear()
        else:
            tasks.append(table.unmerged(line))
            table.add(line)
    for what, left_out in non_tasks.items():
        warn_left_out(left_out, what)
    if table.lone:
        more = f", as do {len(table.lone) - 1:,} more" if table.lone[1:] else ""
        hint = "Remove it if it is a note or a heading."
        log.warning("Warning: %s has one value only%s. %s", table.lone[0].place, more, hint)
    return tasks


class _Table:
    """What a table's tasks are like, and the sums of those read so far."""

    def __init__(self, lines: Sequence[RawRow], columns: set[int]) -> None:
        self._columns = columns
        sample = [self.unmerged(line) for line in lines[:_LINES_SAMPLED]]
        if plain := [line for line in sample if not self._is_marked(line)]:
            sample = plain
        rows = [line for line in sample if not self._is_lone(line)]
        self._kinds = column_kinds(rows or sample)
        self._required = used_columns(rows, share=0.7)
        # Where whole tasks are often a few words too, such words alone are no sign of a heading.
        short = Counter(at for row in rows for at, v in row.filled.items() if kind(v) == "label")
        self._terse = {column for column, count in short.items() if count > max(1, len(rows) / 20)}
        self.lone: list[RawRow] = []  # tasks of one value that the user should look at
        gap = next((at for at, line in enumerate(sample) if at and line.is_apart), len(sample))
        # Whether tasks often have one value only.
        self._is_sparse = not rows or sum(map(self._is_short, sample[:gap])) > max(1, gap / 5)
        self._labels = Counter(text for line in lines if _TOTAL.fullmatch(text := _label(line)))
        self._count = 0
        self._sums: dict[int, float] = defaultdict(float)
        self.section: dict[int, float] = defaultdict(float)  # since the last line left out

    def unmerged(self, line: RawRow) -> RawRow:
        if not line.merged:
            return line
        covered = {at: text for at, text in line.merged.items() if at in self._columns}
        return replace(line, cells=[covered.get(at, cell) for at, cell in enumerate(line.cells)])

    def add(self, task: RawRow) -> None:
        self._count += 1
        for column, cell in enumerate(task.cells):
            if self._kinds.get(column) == "number" and (amount := _amount(cell)):
                self._sums[column] += amount
                self.section[column] += amount

    def is_ordinary(self, line: RawRow) -> bool:
        """Whether it is a task, wherever it stands."""
        if self._is_banner(line) or line.adds_up:
            return False
        line = self.unmerged(line)
        if _asks(line):
            return True
        if self._is_lone(line):
            return self._is_sparse and not (line.is_apart or self._is_marked(line))
        is_bare = not _label(line) and self._misfits(line)
        is_cut = line.is_spaced and self._misfits(line)  # a sentence, at its commas
        return not (is_bare or is_cut or self._is_marked(line) or self._is_odd(line))

    def is_units(self, line: RawRow) -> bool:
        filled = line.filled
        lacks = bool(self._required - set(filled))
        is_beside = lacks and min(filled) > min(self._columns)
        for at, text in filled.items():
            over_numbers = self._kinds.get(at) == "number"
            is_unit = _UNIT.fullmatch(text) and (lacks or over_numbers or text[0] in "-=:")
            if not (is_unit or (lacks and over_numbers and kind(text) == "label")):
                return False
        return is_beside or len(filled) > 1 or filled[min(filled)][0] in "-="

    def is_totals(self, line: RawRow, is_foot: bool, is_apart: bool) -> bool:
        label = _label(line)
        is_named, is_like = _TOTAL.fullmatch(label), _LIKE_A_TOTAL.fullmatch(label)
        if not (is_named or is_like or is_foot) or _asks(line):
            return False
        if line.adds_up and kind(label) == "label":
            return True
        others = [text for text in line.filled.values() if text != label]
        has_gaps, is_odd = bool(self._required - set(line.filled)), self._is_odd(line)
        is_sum = self._is_sum(line)
        if is_named and is_sum and (has_gaps or is_odd):
            return True
        if not all(map(_is_figure, others)):
            return False
        if not is_named:
            is_bare = is_foot and has_gaps and kind(label) == "label"
            if is_sum and (is_bare or (is_like and is_like["group"])):
                return True
            is_doubtful = is_sum and bool(is_like or (is_odd and label.rstrip(":").isalpha()))
        elif not (has_gaps or is_odd) and self._labels[label] > 1:
            return False  # a value of its column, as in a table of operations
        elif label.lower().startswith("sub") and others:
            return True
        else:
            is_count = any(re.match(rf"{self._count}\b", text) for text in others)
            has_figure = is_odd and (is_count or any(map(str.isdigit, label)))
            if is_foot and (is_sum or has_gaps or is_apart or has_figure):
                return True
            is_doubtful = bool(others) or is_odd
        if is_foot and is_doubtful:
            raise _doubt(line, _TOTALS)
        return False

    def is_note(self, line: RawRow, is_foot: bool, is_apart: bool) -> bool:
        if self._is_banner(line):
            return True
        line = self.unmerged(line)
        if self._is_lone(line):
            return self._is_lone_note(line, is_foot, is_apart)
        if not is_foot or _asks(line):
            return False
        text = next(iter(line.filled.values()))
        is_marked, is_odd = bool(_NOTE_START.match(text)), self._is_odd(line)
        is_set_off = is_apart and (len(self._columns) == 1 or text.endswith(":"))
        misfits = self._misfits(line)
        if is_marked and (is_set_off or misfits):
            return True
        is_stray = is_apart and misfits and (is_odd or line.is_spaced)
        if is_stray or (is_marked and is_odd and text[0].isalpha()):
            raise _doubt(line, _NOTE)
        return False

    def _is_lone_note(self, line: RawRow, is_foot: bool, is_apart: bool) -> bool:
        """Whether a line of one value is a note, and not a task that lacks the other values."""
        [(column, text)] = line.filled.items()
        is_marked, is_odd = bool(_NOTE_START.match(text)), self._is_odd(line)
        if self._is_sparse:
            return is_apart and (is_marked or is_odd)
        is_heading = False
        if not _asks(line):
            usual = self._kinds.get(column)
            if is_marked or is_apart or (is_odd and usual == "number"):
                return True
            has_prose = any(each in PROSE for each in self._kinds.values())
            is_required = column in self._required
            is_heading = has_prose and kind(text) == "label" and bool(usual or not is_required)
            is_terse = is_required and usual in PROSE and column in self._terse and not is_foot
            if (is_heading and not is_terse) or (is_foot and usual == "question"):
                raise _doubt(line, _NOTE)
        if is_foot or is_heading or line.is_apart:
            self.lone.append(line)
        return False

    def _is_lone(self, line: RawRow) -> bool:
        return len(self._columns) > 1 and len(line.filled) == 1

    def _is_short(self, line: RawRow) -> bool:
        """Whether it is more like a task with one value than like a heading."""
        if not self._is_lone(line) or self._is_odd(line):
            return False
        [(column, text)] = line.filled.items()
        return kind(text) in PROSE or (column in self._required and len(self._required) <= 2)

    def _is_banner(self, line: RawRow) -> bool:
        """Whether it is one cell, merged across the table."""
        if len(self._columns & set(line.merged)) < max(1, len(self._columns) // 2):
            return False
        return len(line.filled) == 1 and {*line.merged.values()} <= {*line.filled.values()}

    def _is_marked(self, line: RawRow) -> bool:
        label = _label(line)
        is_total = _TOTAL.fullmatch(label) or _LIKE_A_TOTAL.fullmatch(label)
        return bool(is_total or _NOTE_START.match(label)) and not _asks(line)

    def _is_odd(self, line: RawRow) -> bool:
        """Whether its first words stand among numbers, or are a label among sentences."""
        for column, text in line.filled.items():
            if (its := kind(text)) != "number":
                usual = self._kinds.get(column)
                return usual == "number" or (usual in PROSE and its == "label")
        return False

    def _misfits(self, line: RawRow) -> bool:
        filled = line.filled
        return not self._required <= set(filled) <= self._columns or any(
            self._kinds.get(column) == "number" != kind(text) for column, text in filled.items()
        )

    def _is_sum(self, line: RawRow) -> bool:
        return self._count > 1 and any(
            math.isclose(amount, sums.get(column, 0), abs_tol=0.011)
            for column, text in line.filled.items()
            if (amount := _amount(text))
            for sums in (self._sums, self.section)
        )


def _label(line: RawRow) -> str:
    """The first value that is no number."""
    texts = filter(None, map(str.strip, line.cells))
    return next((text for text in texts if kind(text) != "number"), "")


def _asks(line: RawRow) -> bool:
    return any(kind(text) == "question" for text in line.filled.values())


def _is_figure(text: str) -> bool:
    """Whether it is a figure such as `12`, `12 tasks` or a dash."""
    is_short = kind(text) in ("number", "label")
    return is_short and bool(re.match(r"\W*(\d|$)", text) or _TOTAL.fullmatch(text))


def _amount(text: str) -> float | None:
    digits = re.sub(r"[\s$€£¥%']", "", text)
    if re.search(r",(\d\d?|\d{4,})$", digits):  # a decimal comma
        digits = digits.replace(".", "").replace(",", ".")
    try:
        return float(digits.replace(",", ""))
    except ValueError:
        return None


def _doubt(line: RawRow, what: str) -> InputError:
    return Ambiguous(
        f"{line.place} may be a task, or {what}. Remove it if it is no task. Else fill in all its "
        "values, and move it up among the other tasks."
    )
