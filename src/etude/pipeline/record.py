"""Runs the agent with a checkpoint, and writes what happened. Collect and evaluate share it."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from etude.pipeline.budget import Budget
from etude.pipeline.hosting import stage_store
from etude.pipeline.plans import AgentPlan
from etude.pipeline.progress import progress
from etude.pipeline.staff import Policy, Staff, staffed
from etude.rollouts.gateway.model import Model
from etude.rollouts.store.interface import PAGE_SIZE, POLL_SECONDS, Store
from etude.schema.errors import PassingFault
from etude.schema.layout import CALLS_FILE, ROLLOUTS_FILE, SPANS_FILE
from etude.schema.records import Call, Rollout, Span, Transcript
from etude.schema.tables import CALLS, ROLLOUTS, SPANS

_ERRORS_SHOWN = 3


More = Callable[[list[Rollout]], list[Rollout]]


def record(
    plan: AgentPlan,
    requested: list[Rollout],
    policy: Policy,
    *,
    store_path: Path,
    out: Path,
    budget: Budget | None = None,
    more: More | None = None,
    debrief: Callable[[Model, Iterator[Transcript]], None] | None = None,
) -> list[Rollout]:
    """Runs those of `requested` that the store has not finished, and returns them all.

    Whenever all have ended, `more` takes them and gives the whole of what is wanted then. At
    last `debrief` gets them, while the model is still loaded.
    """
    with stage_store(plan.runners, store_path) as (store, queue), ExitStack() as stack:
        stored = take_back(store, queue)
        tally = _Tally(store, queue, max(len(requested), stored), plan.task.max_error_rate)
        staff = None
        while True:
            tally.catch_up()
            if not tally.is_complete:
                staff = staff or stack.enter_context(staffed(plan, policy, store, queue, budget))
                store.add_all(
                    queue, requested, store.publish(policy.resources) if policy.resources else 0
                )
                _wait(staff, f"{requested[0].version} on {requested[0].split} tasks", tally, budget)
            if (
                not more
                or len(requested := more(list(store.query(queue=queue)))) <= tally.requested
            ):
                break
            tally.requested = len(requested)
        if debrief:
            staff = staff or stack.enter_context(staffed(plan, policy, store, queue, budget))
            debrief(staff.model, _transcripts(store, queue, list(store.query(queue=queue))))
        stack.close()
        return write_queue(store, queue, out)


def take_back(store: Store, queue: str) -> int:
    """Readies a queue that an interrupted stage left, and counts its rollouts."""
    store.release_running(queue)
    statuses = {rollout.rollout_id: rollout.status for rollout in store.query(queue=queue)}
    # Whatever stopped the last run may have been the cause of these too.
    store.requeue([name for name, status in statuses.items() if status.is_retried], queue)
    return len(statuses)


@dataclass
class _Tally:
    store: Store
    queue: str
    requested: int
    max_error_rate: float
    ended: int = 0
    _cursor: int = 0
    _unscored: list[Rollout] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return self.ended >= self.requested

    def catch_up(self) -> int:
        """How many more rollouts have ended. Raises when too many have no reward."""
        before = self.ended
        while (page := self.store.ended(self.queue, self._cursor)).rollouts:
            self._cursor, self.ended = page.cursor, self.ended + len(page.rollouts)
            self._unscored += [rollout for rollout in page.rollouts if rollout.reward is None]
        if len(self._unscored) > self.max_error_rate * self.requested:
            # So that the next run, once the cause is mended, tries them again.
            self.store.requeue([rollout.rollout_id for rollout in self._unscored], self.queue)
            raise too_many_errors(self._unscored, self.requested, self.max_error_rate)
        return self.ended - before


def _wait(staff: Staff, label: str, tally: _Tally, budget: Budget | None) -> None:
    with progress(label, tally.requested, tally.ended, staff.at_once) as advance:
        while not tally.is_complete:
            time.sleep(POLL_SECONDS)
            staff.tend()
            for _ in range(tally.catch_up()):
                advance()
            if budget and not tally.is_complete:
                budget.check()


def write_queue(store: Store, queue: str, out: Path) -> list[Rollout]:
    rollouts = list(store.query(queue=queue))
    spans: list[Span] = []

    def calls() -> Iterator[Call]:
        for transcript in _transcripts(store, queue, rollouts):
            spans.extend(transcript.spans)
            yield from transcript.calls

    ROLLOUTS.write(out / ROLLOUTS_FILE, rollouts)
    CALLS.write(out / CALLS_FILE, calls())
    SPANS.write(out / SPANS_FILE, spans)
    return rollouts


def _transcripts(store: Store, queue: str, rollouts: list[Rollout]) -> Iterator[Transcript]:
    for start in range(0, len(rollouts), PAGE_SIZE):
        ids = [rollout.rollout_id for rollout in rollouts[start : start + PAGE_SIZE]]
        yield from store.transcripts(ids, queue)


def too_many_errors(unscored: list[Rollout], requested: int, limit: float) -> PassingFault:
    causes = Counter(r.error or "the agent returned None as its reward" for r in unscored)
    lines = [f"  {count} x {cause}" for cause, count in list(causes.items())[:_ERRORS_SHOWN]]
    return PassingFault(
        f"{len(unscored)} of {requested} rollouts ended without a reward, which is past "
        f"task.max_error_rate ({limit:g}). The first causes:\n" + "\n".join(lines) + "\n"
        "Mend the cause and run the same command. Where the model's reply is to blame, have the "
        "agent return a low reward or raise etude.PolicyFailure."
    )
