"""Tells a full disk from other failures. Each library reports it in a form of its own."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from etude.schema.errors import DiskFull

_FULL = re.compile(r"No space left on device|Disk quota exceeded|database or disk is full")
_MESSAGE = "the disk is full. Free some space, and the same command continues from here."


@contextmanager
def naming_full_disk() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not _FULL.search(str(cause)):
            cause = cause.__cause__ or cause.__context__
        if not cause or isinstance(error, DiskFull):
            raise
        # Another process's failure comes with its traceback, which adds nothing here.
        said = [line for line in str(cause).splitlines() if _FULL.search(line)][-1]
        raise DiskFull(f"{_MESSAGE} It said: {said.strip()}") from None
