"""Task files: JSONL, JSON, CSV and Parquet. Values stay as they were typed."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from etude.data.rows import Row, to_row
from etude.schema.errors import InputError, suggest

_DELIMITERS = ",;\t|"
_SPACE = re.compile(r"\s*")


def read_file(path: Path) -> list[Row]:
    if not path.is_file():
        beside = [other.name for other in path.parent.glob("*") if other.suffix in READERS]
        hint = suggest(path.name, beside) if beside else "Paths start at the project's folder."
        raise InputError(f"{path} does not exist. {hint}")
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"{path}: unknown kind of file. Save it as one of {', '.join(READERS)}.")
    try:
        rows = list(reader(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error
    if not rows:
        raise InputError(f"{path} holds no tasks.")
    return rows


def read_text(path: Path) -> str:
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text. Save the file as UTF-8.")
    return text


def _read_json(path: Path) -> Iterator[Row]:
    """Any run of JSON objects and arrays of objects, so that a wrong suffix does no harm."""
    text = read_text(path)
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    start, line = 0, 1
    while True:
        space = _SPACE.match(text, start)
        assert space is not None
        start, line = space.end(), line + space.group().count("\n")
        if start == len(text):
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: {error}.") from None
        if isinstance(value, list):
            for number, record in enumerate(value, 1):
                yield to_row(f"{path}, item {number}", record)
        else:
            yield to_row(f"{path}, line {line}", value)
        start, line = end, line + text.count("\n", start, end)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := _repeated([key for key, _ in pairs]):
        raise ValueError(f"an object has the key '{repeated}' twice; keep one")
    return dict(pairs)


def _repeated(names: list[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1 and name), None)


def _read_csv(path: Path) -> Iterator[Row]:
    records = _csv_records(path)
    place, header = next(records, (str(path), []))
    header = [name.strip() for name in header]
    if repeated := _repeated(header):
        raise InputError(f"{place}: two columns are named '{repeated}'. Rename one.")
    named = max((number for number, name in enumerate(header, 1) if name), default=0)
    for place, cells in records:
        if len(cells) < named or any(cell.strip() for cell in cells[named:]):
            raise InputError(
                f"{place}: {len(cells)} values under a header of {named}. The first line must "
                "name every column, and a value that holds the separator must be in quotes."
            )
        pairs = zip(header[:named], cells, strict=False)
        yield Row(place, {name or f"column_{at}": cell for at, (name, cell) in enumerate(pairs, 1)})


def _csv_records(path: Path) -> Iterator[tuple[str, list[str]]]:
    text = read_text(path)
    first_line = re.sub(r'"[^"]*"', "", next(iter(text.lstrip("\r\n").splitlines()), ""))
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(_DELIMITERS, key=first_line.count)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        strict=True,
        # If the header has a space after each separator, such spaces are layout and not data.
        skipinitialspace=first_line.count(f"{delimiter} ") == first_line.count(delimiter) > 0,
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: not valid CSV: {error}. Check the quotes."
        ) from None


def _read_parquet(path: Path) -> Iterator[Row]:
    try:
        records = pq.ParquetFile(path).read().to_pylist()
    except pa.ArrowException as error:
        raise InputError(f"{path}: not a whole Parquet file: {error}") from None
    for number, record in enumerate(records, 1):
        yield to_row(f"{path}, row {number}", record)


READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
