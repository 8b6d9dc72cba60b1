"""A guard against the user's code ending Etude's process as if the work were done."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from etude.schema.errors import EtudeError, InvalidCode

_PACKAGE = Path(__file__).parents[2]
_real_exit = os._exit
# The process of each block that is open. A forked child inherits them, and may end as it likes.
_guarded: list[int] = []


@contextmanager
def no_early_success() -> Iterator[None]:
    """Turns `os._exit(0)`, and a `sys.exit(0)` that is not Etude's, into a failure."""
    _guarded.append(os.getpid())
    _rebind(_real_exit, _failing_exit)
    try:
        yield
    except SystemExit as leaving:
        frames = reversed(traceback.extract_tb(leaving.__traceback__))
        caller = next(frame for frame in frames if not frame.filename.startswith("<frozen"))
        # Only the low byte is kept, which `sys.exit(os.system(...))` leaves at 0.
        status = leaving.code % 256 if isinstance(leaving.code, int) else leaving.code
        if status not in (None, 0) or Path(caller.filename).is_relative_to(_PACKAGE):
            raise
        raise InvalidCode(_complaint("sys.exit()", caller)) from None
    finally:
        _guarded.pop()
        if not _guarded:
            _rebind(_failing_exit, _real_exit)


def _rebind(old: object, new: object) -> None:
    """Replaces `_exit` in `os`, and in each module that has imported it from there."""
    for module in list(sys.modules.values()):
        with suppress(AttributeError):
            # Past the module's own lookup, with which a lazy one would load itself.
            if (names := object.__getattribute__(module, "__dict__")).get("_exit") is old:
                names["_exit"] = new


def _failing_exit(status: int) -> NoReturn:
    if os.getpid() not in _guarded:
        _real_exit(status)
    complaint = _complaint(f"os._exit({status})", traceback.extract_stack(limit=2)[0])
    with suppress(OSError):
        os.write(2, f"\netude: {complaint}\n".encode(errors="replace"))
    _real_exit(status % 256 or EtudeError.exit_status)


def _complaint(call: str, frame: traceback.FrameSummary) -> str:
    place = f"{frame.filename}, line {frame.lineno}"
    return f"{place}, called {call} before the work was done. Have it return, or raise an error."
