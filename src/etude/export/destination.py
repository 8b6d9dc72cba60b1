"""Where an export goes: a new path, which appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from etude.schema.errors import Inaccessible, WouldOverwrite
from etude.schema.files import follow_umask


def check_is_new(path: Path) -> None:
    if os.path.lexists(path):
        raise WouldOverwrite(f"{path} exists, and an export replaces nothing. Give a new path.")


@contextmanager
def new(path: Path) -> Iterator[Path]:
    """Yields a place to write a file or folder, which becomes `path` if the block succeeds."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".etude-export-", dir=path.parent) as folder:
            yield (partial := Path(folder, "partial"))
            follow_umask(partial)
            # Again, since merging a large model takes minutes.
            check_is_new(path)
            partial.rename(path)
    except OSError as error:
        raise Inaccessible(f"{path} cannot be written: {error}.") from error
