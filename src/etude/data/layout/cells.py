"""A row of text cells, and what its cells look like."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

log = logging.getLogger(__name__)

Kind = Literal["number", "question", "sentence", "label"]
PROSE = ("question", "sentence")

# The names under which task files keep what an agent is asked, and what it should answer.
TASK_FIELDS = frozenset(
    {"question", "prompt", "input", "instruction", "query", "problem", "task", "text", "goal"}
    | {"answer", "completion", "output", "response", "solution", "target", "label", "expected"}
    | {"utterance", "sentence", "request", "reply", "messages", "chosen", "rejected"}
)
_USUAL_NAMES = TASK_FIELDS | (
    {"id", "context", "system", "user", "assistant", "intent", "category", "topic", "correct"}
    | {"difficulty", "score", "reference", "timestamp"}
)
_NAME = re.compile(r"#|(?=.*[^\W\d])[\w#%(\[][\w\s.,:()\[\]/#%&*+?!'\u2019$€£°-]{0,39}")
_LETTER = re.compile(r"[^\W\d]")
_DIGIT = re.compile(r"\d")
_MOST_WORDS = 5  # of a label


@dataclass(slots=True)
class RawRow:
    """The cells of one line of a CSV file or a sheet, before its header is known."""

    place: str
    cells: list[str]
    # What only a workbook knows.
    merged: dict[int, str] = field(default_factory=dict)  # of the cells that a merge covers
    adds_up: bool = False  # whether a formula sums the cells above it
    fault: str = ""  # why a cell cannot be read, which matters unless the line is left out

    is_apart: bool = False  # whether a blank line stands above it

    @property
    def filled(self) -> dict[int, str]:
        return {at: text for at, cell in enumerate(self.cells) if (text := cell.strip())}

    @property
    def width(self) -> int:
        return max(self.filled, default=-1) + 1

    @property
    def is_spaced(self) -> bool:
        """Whether each value after the first starts with a space, as in a sentence with commas."""
        later = [self.cells[at] for at in self.filled][1:]
        return bool(later) and all(cell[0] == " " for cell in later)

    @property
    def is_names(self) -> bool:
        """Whether every value could be a column's name."""
        texts = self.filled.values()
        return all(_NAME.fullmatch(text) and len(text.split()) <= _MOST_WORDS for text in texts)

    @property
    def usual_names(self) -> int:
        """How many values are names that task files often have, such as `Right answer`."""
        names = {text.lower() for text in self.filled.values() if _NAME.fullmatch(text)}
        words = (re.findall(r"[^\W_]+", name.partition("(")[0]) for name in names)
        return sum(0 < len(each) <= 2 and each[-1] in _USUAL_NAMES for each in words)


def kind(text: str) -> Kind:
    """What a cell's text looks like. Dates and amounts count as numbers."""
    if text.endswith(("?", "\uff1f")):
        return "question"
    if not _LETTER.search(text) and _DIGIT.search(text):
        return "number"
    words = len(text.split(maxsplit=_MOST_WORDS))
    has_stop = (words > 1 and text.endswith((".", "!"))) or text.endswith("\u3002")
    return "sentence" if has_stop or words > _MOST_WORDS or len(text) > 40 else "label"


def column_kinds(lines: Sequence[RawRow], share: float = 0.6) -> dict[int, Kind]:
    """For each column in which this share of the values is of one kind, that kind."""
    counts: dict[int, Counter[Kind]] = {}
    for line in lines:
        for at, text in line.filled.items():
            counts.setdefault(at, Counter())[kind(text)] += 1
    kinds: dict[int, Kind] = {}
    for at, count in counts.items():
        [(commonest, times)] = count.most_common(1)
        if times >= share * count.total():
            kinds[at] = commonest
        elif count["question"] + count["sentence"] >= share * count.total():
            kinds[at] = "sentence"
    return kinds


def used_columns(lines: Sequence[RawRow], share: float) -> set[int]:
    """The columns that more than this share of the lines fill."""
    counts = Counter(at for line in lines for at, cell in enumerate(line.cells) if cell.strip())
    return {column for column, count in counts.items() if count > share * len(lines)}


def warn_left_out(lines: Sequence[RawRow], what: str) -> None:
    """Logs one warning for all these lines, with the numbers of the first few."""
    if lines:
        others = [line.place.rpartition(" ")[2] for line in lines[1:]]
        rest = f" and {len(others) - 9:,} more" if others[9:] else ""
        also = f" (also {', '.join(others[:9])}{rest})" if others else ""
        log.warning("Warning: %s is taken for %s, and left out%s.", lines[0].place, what, also)
