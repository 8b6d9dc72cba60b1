"""The pipeline as a Prefect flow. `python flows/train.py` runs it once."""

import sys
from pathlib import Path

from etude.pipeline.flows import flow, run_pipeline

PROJECT = Path(__file__).resolve().parents[1]


@flow
def train(
    overrides: dict | None = None,
    versions: int | None = None,
    retry_seconds: list[float] | None = None,
):
    """Runs each DVC stage as a task. `overrides` win over params.yaml: {"train.lr": 0.0001}."""
    return run_pipeline(PROJECT, overrides, versions, retry_seconds=retry_seconds)


if __name__ == "__main__":
    sys.exit(not train(return_state=True).is_completed())
