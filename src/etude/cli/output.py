"""Prints data for a terminal or a pipe."""

import signal
import sys
from collections.abc import Iterable


def print_lines(lines: Iterable[str]) -> None:
    """As UTF-8 in any locale. It ends quietly when a reader such as `head` has had enough."""
    previous = signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        for line in lines:
            sys.stdout.buffer.write(line.encode() + b"\n")
        sys.stdout.flush()
    finally:
        signal.signal(signal.SIGPIPE, previous)
