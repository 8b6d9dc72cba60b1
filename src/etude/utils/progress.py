"""A progress bar with an estimate, which keeps to a line now and then in a log file."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def progress(label: str, total: int, done: int, at_once: int = 1) -> Iterator[Callable[[], None]]:
    """Yields a function to call as each piece ends; `at_once` of them are worked on together."""
    began = time.monotonic()
    with tqdm(
        desc=label,
        total=total,
        initial=done,
        bar_format="{l_bar}{bar}| {n}/{total} [{elapsed}{postfix}]",
        miniters=1,
        mininterval=0.2 if sys.stderr.isatty() else 15,
    ) as bar:

        def advance() -> None:
            finished = bar.n + 1
            # The others in progress are half done on average. Counting them as not begun would
            # make the first estimates many times too long.
            reached = finished + min(at_once - 1, total - finished) / 2
            left = (time.monotonic() - began) * (total - reached) / (reached - done)
            bar.set_postfix_str(f"about {tqdm.format_interval(left)} left", refresh=False)
            bar.update()

        yield advance
