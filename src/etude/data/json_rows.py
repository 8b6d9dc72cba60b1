"""Any run of JSON objects and arrays of objects, so that a wrong suffix does no harm."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from etude.data.rows import Row, to_row
from etude.data.wrappers import unwrapped
from etude.schema.errors import InputError, Malformed, TooLarge
from etude.schema.limits import MAX_TASK_CHARACTERS, TASK_TOO_LARGE, TOO_DEEP
from etude.schema.text import open_text

# Files that were joined keep each one's byte-order mark.
_NOT_SPACE = re.compile("[^\\s\ufeff]")
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_WRAPPER_DEPTH = 3


def read_json_rows(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        scanner = _Scanner(path, file)
        if scanner.peek() == "{":
            place, first = scanner.place, _in_parts(scanner, _WRAPPER_DEPTH)
            yield from [to_row(place, first)] if scanner.peek() else unwrapped(path, place, first)
        while scanner.peek():
            if scanner.take("["):
                for number in _members(scanner, "]"):
                    yield to_row(f"{scanner.place}, item {number}", scanner.value())
            else:
                yield to_row(scanner.place, scanner.value())


def _members(scanner: "_Scanner", end: str) -> Iterator[int]:
    """Stops before each member of an array or an object, with its number."""
    number = 0
    while not scanner.take(end):
        if number and not scanner.take(","):
            raise scanner.invalid(f"Expecting ',' or '{end}'")
        scanner.peek()
        yield (number := number + 1)


def _in_parts(scanner: "_Scanner", depth: int) -> Any:
    """The next value. It may wrap all the tasks, and so be larger than any one may be."""
    if scanner.is_at(_LIST_OF_OBJECTS) and scanner.take("["):
        return [scanner.value() for _ in _members(scanner, "]")]
    if not (depth and scanner.take("{")):
        return scanner.value()
    place, pairs = scanner.place, []
    for _ in _members(scanner, "}"):
        if scanner.peek() != '"':
            raise scanner.invalid("Expecting property name enclosed in double quotes")
        key = str(scanner.value())
        if not scanner.take(":"):
            raise scanner.invalid("Expecting ':' delimiter")
        pairs.append((key, _in_parts(scanner, depth - 1)))
    try:
        return _unique_keys(pairs)
    except ValueError as error:
        raise Malformed(f"{place}: {error}.") from None


class _Scanner:
    """Holds a window of the file, so that a task past the limit is never read whole."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._text, self._at, self._is_last = "", 0, False
        self._line = self._column = 1
        self._decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)) and not self._is_last:
            self._move_to(len(self._text))
        if not found:
            return ""
        self._move_to(found.start())
        return found[0]

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        return bool(self.peek() and pattern.match(self._text, self._at))

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._move_to(self._at + 1)
        return is_next

    def value(self) -> object:
        try:
            value, end = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            is_cut = error.pos - self._at > MAX_TASK_CHARACTERS or "Unterminated" in error.msg
            if is_cut and not self._is_last:
                raise TooLarge(f"{self.place}: {TASK_TOO_LARGE}.") from None
            self._move_to(error.pos)
            raise self.invalid(error.msg.removesuffix(" at")) from None
        except RecursionError:
            raise TooLarge(f"{self.place}: {TOO_DEEP}.") from None
        except ValueError as error:
            raise Malformed(f"{self.place}: {error}.") from None
        self._move_to(end)
        return value

    def invalid(self, problem: str) -> InputError:
        if self._text.startswith("```", self._at):
            problem = "a code fence. Remove its lines"
        elif self._text.startswith(("//", "/*", "#"), self._at):
            problem = "a comment. Remove it"
        elif re.search(r",\s*[\]}]\Z", self._text[max(0, self._at - 200) : self._at + 1]):
            problem = "a comma after the last item. Remove it"
        return Malformed(f"{self.place}, column {self._column}: not valid JSON: {problem}.")

    def _move_to(self, end: int) -> None:
        self._line += (breaks := self._text.count("\n", self._at, end))
        start = self._text.rfind("\n", self._at, end) if breaks else self._at - self._column
        self._at, self._column = end, end - start
        if len(self._text) - end < 2 * MAX_TASK_CHARACTERS and not self._is_last:
            more = self._file.read(3 * MAX_TASK_CHARACTERS - len(self._text) + end)
            self._text, self._at, self._is_last = self._text[end:] + more, 0, not more


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key '{repeated}' twice; keep one")
    return values
