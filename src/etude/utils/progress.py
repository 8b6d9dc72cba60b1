"""Progress on stderr: a bar on a terminal, and a plain line now and then anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

__fingerprint__ = False  # it only shows how far a stage is

_BAR_SECONDS = 0.2
_LINE_SECONDS = 15


@contextmanager
def progress(label: str, total: int, done: int, at_once: int = 1) -> Iterator[Callable[[], None]]:
    """Yields a function to call as each piece ends; `at_once` of them are worked on together."""
    began = shown_at = time.monotonic()
    finished, is_terminal = done, sys.stderr.isatty()

    def show(end: str = "") -> None:
        elapsed = time.monotonic() - began
        status = f"{finished}/{total} in {timedelta(seconds=round(elapsed))}"
        if done < finished < total:
            # The others in progress are half done on average. Counting them as not begun would
            # make the first estimates many times too long.
            reached = finished + min(at_once - 1, total - finished) / 2
            left = elapsed * (total - reached) / (reached - done)
            status += f", about {timedelta(seconds=round(left))} left"
        line = f"{label}: {status}\n"
        if is_terminal:
            line = f"\r{_bar(label, finished, total, status)}{end}"
        # A terminal that has gone must not end the run.
        with suppress(OSError):
            print(line, end="", file=sys.stderr, flush=True)

    def advance() -> None:
        nonlocal finished, shown_at
        finished += 1
        pause = _BAR_SECONDS if is_terminal else _LINE_SECONDS
        if finished < total and time.monotonic() - shown_at >= pause:
            shown_at = time.monotonic()
            show()

    show()
    try:
        yield advance
    finally:
        show("\n")


def _bar(label: str, finished: int, total: int, status: str) -> str:
    # Not rich's live display, which erases lines that an agent prints unless it may take over
    # stdout, and leaves the cursor hidden after a kill.
    from rich.console import Console
    from rich.progress_bar import ProgressBar
    from rich.table import Column, Table
    from rich.text import Text

    columns = Column(no_wrap=True), Column(ratio=1), Column(no_wrap=True)
    row = Table.grid(*columns, padding=(0, 1), expand=True)
    row.add_row(Text(label), ProgressBar(total, finished), Text(status))
    with (console := Console(stderr=True, force_jupyter=False)).capture() as drawn:
        console.print(row)
    return drawn.get().rstrip("\n")
