"""Rollouts read back from their Parquet files, with their calls and spans."""

from collections.abc import Collection
from pathlib import Path

from etude.schema.layout import CALLS_FILE, ROLLOUTS_FILE, SPANS_FILE
from etude.schema.records import Transcript
from etude.schema.tables import CALLS, ROLLOUTS, SPANS


def read_transcripts(folder: Path, only: Collection[str] | None = None) -> list[Transcript]:
    found = {
        rollout.rollout_id: Transcript(rollout, [], [])
        for rollout in ROLLOUTS.read(folder / ROLLOUTS_FILE)
        if only is None or rollout.rollout_id in only
    }
    for call in CALLS.read(folder / CALLS_FILE):
        if call.rollout_id in found:
            found[call.rollout_id].calls.append(call)
    for span in SPANS.read(folder / SPANS_FILE):
        if span.rollout_id in found:
            found[span.rollout_id].spans.append(span)
    return list(found.values())
