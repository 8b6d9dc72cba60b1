"""Prints data for a terminal or a pipe: all at once, or a page at a time."""

import os
import signal
import sys
import termios
import tty
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

_PROMPT = "Enter: next, q: quit"
_PLAIN = os.terminal_size((100, 24))
_QUIT = (b"q", b"Q", b"\x04", b"")  # the last two are Ctrl-D and a terminal that has gone


def print_lines(lines: Iterable[str]) -> None:
    """Prints as UTF-8 in any locale, and ends quietly when a reader such as `head` has enough."""
    previous = signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        for line in lines:
            sys.stdout.buffer.write(line.encode() + b"\n")
        sys.stdout.flush()
    finally:
        signal.signal(signal.SIGPIPE, previous)


def screen() -> os.terminal_size:
    """The terminal's size, or one fixed size for a pipe, whose text must not depend on a window."""
    size = os.get_terminal_size(sys.stdout.fileno()) if sys.stdout.isatty() else _PLAIN
    return os.terminal_size((size.columns or _PLAIN.columns, size.lines or _PLAIN.lines))


def show(pages: Iterable[list[str]]) -> None:
    """Prints pages one at a time on a terminal, and all at once anywhere else."""
    if not (sys.stdout.isatty() and sys.stdin and sys.stdin.isatty()):
        print_lines(line for page in pages for line in page)
        return
    with _key_by_key(), suppress(KeyboardInterrupt):
        for number, lines in enumerate(_screenfuls(pages)):
            if number and not _wants_more():
                return
            print_lines(lines)


def _screenfuls(pages: Iterable[list[str]]) -> Iterator[list[str]]:
    for page in pages:
        height = max(1, screen().lines - 1)
        parts = (page[at : at + height] for at in range(0, len(page), height))
        yield from filter(any, parts)


def _wants_more() -> bool:
    prompt = _PROMPT[: screen().columns - 1]
    print(prompt, end="", flush=True)
    try:
        while (key := os.read(sys.stdin.fileno(), 1)) not in (b"\n", b"\r", b" ", *_QUIT):
            pass
    finally:
        print("\r" + " " * len(prompt) + "\r", end="", flush=True)
    return key not in _QUIT


@contextmanager
def _key_by_key() -> Iterator[None]:
    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin, termios.TCSADRAIN)
        yield
    finally:
        # Keys that were not read must not reach the shell.
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)
