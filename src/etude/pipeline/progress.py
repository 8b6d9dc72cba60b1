"""A progress bar with an estimate, which keeps to a line now and then in a log file."""

import sys
from typing import NoReturn

from tqdm import tqdm


def progress_bar(label: str, total: int, done: int, unit: str) -> "tqdm[NoReturn]":
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        # Rollouts end in bursts, so the overall rate predicts better than the recent one.
        smoothing=0,
        miniters=1,
        mininterval=0.2 if sys.stderr.isatty() else 15,
    )
