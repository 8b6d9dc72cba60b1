"""Trains on from the champion. `python flows/nightly.py` runs it once."""

import sys
from pathlib import Path

from etude.pipeline.flows import flow, run_pipeline

PROJECT = Path(__file__).resolve().parents[1]


@flow
def nightly(
    overrides: dict | None = None,
    versions: int | None = None,
    retry_seconds: list[float] | None = None,
):
    """Goes on from the champion, on the current tasks. After a refusal it tries a variation."""
    return run_pipeline(
        PROJECT, overrides, versions, from_champion=True, retry_seconds=retry_seconds
    )


if __name__ == "__main__":
    sys.exit(not nightly(return_state=True).is_completed())
