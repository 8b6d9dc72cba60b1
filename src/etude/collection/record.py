"""Runs the agent with a checkpoint, and writes what happened. Collect and evaluate share it."""

from collections.abc import Callable, Iterator
from pathlib import Path

from etude.collection.collector import RolloutCollector
from etude.collection.services import Policy
from etude.engines.model import Model
from etude.schema.layout import CALLS_FILE, ROLLOUTS_FILE, SPANS_FILE
from etude.schema.records import Call, Rollout, Span
from etude.schema.rewards import failures_last
from etude.schema.tables import CALLS, ROLLOUTS, SPANS
from etude.schema.transcripts import Transcript
from etude.store.interface import PAGE_SIZE, Store

More = Callable[[list[Rollout]], list[Rollout]]


def record(
    collector: RolloutCollector,
    requested: list[Rollout],
    policy: Policy,
    out: Path,
    *,
    more: More | None = None,
    debrief: Callable[[Model, Iterator[Transcript]], None] | None = None,
) -> list[Rollout]:
    """Runs those of `requested` that the store has not finished, and returns them all.

    Whenever all have ended, `more` takes them and gives the whole of what is wanted then. At
    last `debrief` gets them, while the model is still loaded.
    """
    label = f"{requested[0].version} on {requested[0].split} tasks"
    while True:
        collector.request(requested, policy)
        collector.wait(label, len(collector.requested), lambda: len(collector.ended))
        ended = [collector.ended[name] for name in collector.requested]
        if not more or len(requested := more(ended)) <= len(ended):
            break
    if debrief:
        debrief(
            collector.services(policy).model, _transcripts(collector.store, collector.queue, ended)
        )
    write_rollouts(collector.store, collector.queue, collector.take([*collector.requested]), out)
    return failures_last(ended)


def write_rollouts(store: Store, queue: str, rollouts: list[Rollout], out: Path) -> None:
    spans: list[Span] = []

    def calls() -> Iterator[Call]:
        for transcript in _transcripts(store, queue, rollouts):
            spans.extend(transcript.spans)
            yield from transcript.calls

    ROLLOUTS.write(out / ROLLOUTS_FILE, failures_last(rollouts))
    CALLS.write(out / CALLS_FILE, calls())
    SPANS.write(out / SPANS_FILE, spans)


def _transcripts(store: Store, queue: str, rollouts: list[Rollout]) -> Iterator[Transcript]:
    for start in range(0, len(rollouts), PAGE_SIZE):
        ids = [rollout.rollout_id for rollout in rollouts[start : start + PAGE_SIZE]]
        yield from store.transcripts(ids, queue)
