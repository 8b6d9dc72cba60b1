"""Tells a full disk from other failures. Each library reports it in a form of its own."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from etude.schema.errors import PassingFault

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
        if not cause or str(error).startswith(_MESSAGE):
            raise
        raise PassingFault(f"{_MESSAGE} It said: {cause}") from None
