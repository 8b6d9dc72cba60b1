"""Opens the text files that people write, however their editor saved them."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TextIO

from etude.schema.errors import InputError
from etude.schema.limits import MAX_FILE_BYTES

log = logging.getLogger(__name__)

_GZIP_START = b"\x1f\x8b"
_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
# A UTF-8 character, or a word of another alphabet, would be read as nonsense with no error.
_NOT_WESTERN = re.compile(
    rb"[\xc2-\xc3][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}|[\xc0-\xff]{4}|[\x80-\xff]{6}"
    rb"|[\x00\x81\x8d\x8f\x90\x9d]"
)


def read_text(path: Path) -> str:
    """With each kind of line ending as a line feed."""
    with open_text(path) as file:
        return re.sub(r"\r\n?", "\n", file.read())


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, UTF-16 with its mark, or Windows-1252; plain or in gzip. Line endings are kept."""
    try:
        with path.open("rb") as file:
            is_packed = file.read(2) == _GZIP_START
        with gzip.open(path) if is_packed else path.open("rb") as content:
            binary: IO[bytes] = content  # type: ignore[assignment]
            check_size(path, _unpacked_size(binary) if is_packed else path.stat().st_size)
            encoding = _encoding(path, binary)
            binary.seek(0)
            yield io.TextIOWrapper(binary, encoding, newline="")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: not a whole gzip file: {error}.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None


def check_size(path: Path | str, unpacked_bytes: int) -> None:
    if unpacked_bytes > MAX_FILE_BYTES:
        raise InputError(
            f"{path} holds more than {MAX_FILE_BYTES // 2**20:,} MiB, unpacked. Use a part of it."
        )


def _unpacked_size(content: IO[bytes]) -> int:
    size = 0
    for chunk in _chunks(content):
        if (size := size + len(chunk)) > MAX_FILE_BYTES:
            break
    return size


def _encoding(path: Path, content: IO[bytes]) -> str:
    start = next(_chunks(content), b"")
    encoding = _MARKS.get(start[:2], "utf-8-sig")
    if (line := _first_bad_line(content, encoding)) is None:
        return encoding
    is_marked = start.startswith((*_MARKS, codecs.BOM_UTF8))
    if is_marked or any(map(_NOT_WESTERN.search, _chunks(content))):
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.")
    log.warning("Warning: %s is not UTF-8, so it is read as Windows-1252.", path)
    return "cp1252"


def _first_bad_line(content: IO[bytes], encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in _chunks(content):
            before, null, _ = decoder.decode(chunk).partition("\0")
            line += before.count("\n")
            if null:
                return line
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    return None


def _chunks(content: IO[bytes]) -> Iterator[bytes]:
    content.seek(0)
    return iter(partial(content.read, 2**20), b"")
