"""Text: opening its files, which are Unicode, plain or in gzip, and printing it safely."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO

from etude.schema.errors import Inaccessible, Malformed, TooLarge
from etude.schema.limits import MAX_FILE_BYTES

HOLDS_NUL = "holds a NUL character, which no text does. Remove it, or save the file again as UTF-8"

_GZIP_START = b"\x1f\x8b"
# A model's or a tool's text must not be able to move the cursor or recolour the screen.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def read_text(path: Path) -> str:
    """The file's text, with each kind of line ending as a line feed."""
    with open_text(path) as file:
        text = re.sub(r"\r\n?", "\n", file.read())
    if "\0" in text:
        raise Malformed(f"{path} {HOLDS_NUL}.")
    return text


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens UTF-8, UTF-16 or UTF-32, with its line endings kept.

    No code page is guessed: a file does not say which it is in, and a wrong one gives no error.
    """
    with _open_bytes(path) as content:
        start = content.read(4)
        content.seek(0)
        text = io.TextIOWrapper(content, json.detect_encoding(start), newline="")
        try:
            yield text
        except UnicodeDecodeError as error:
            end = content.tell() - len(error.object) + error.start + 1
            content.seek(0)
            raise Malformed(
                f"{path}, line {len(content.read(end).splitlines())}: not UTF-8 text. The file is "
                "in another encoding, such as Windows-1252, or is damaged. Save it as UTF-8: in "
                "Excel that is 'CSV UTF-8', and in Notepad 'Encoding' under Save As."
            ) from None


def check_size(path: Path | str, unpacked_bytes: int) -> None:
    if unpacked_bytes > MAX_FILE_BYTES:
        raise TooLarge(
            f"{path} holds more than {MAX_FILE_BYTES // 2**20:,} MiB, unpacked. Use a part of it."
        )


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            is_packed = file.read(2) == _GZIP_START
        with gzip.open(path) if is_packed else path.open("rb") as content:
            # gzip stops at its end, and unpacks no more than it is asked to pass.
            check_size(path, content.seek(MAX_FILE_BYTES + 1) if is_packed else path.stat().st_size)
            content.seek(0)
            yield content  # type: ignore[misc]
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Malformed(f"{path}: not a whole gzip file: {error}.") from None
    except OSError as error:
        raise Inaccessible(f"{path} cannot be read: {error.strerror or error}.") from None


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_json(value: object) -> str:
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", json_text(value))


def json_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
