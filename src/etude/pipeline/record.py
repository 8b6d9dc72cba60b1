"""Runs the agent with a checkpoint, and writes what happened. Collect and evaluate share it."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from etude.pipeline.budget import Budget
from etude.pipeline.crew import load_crew
from etude.pipeline.hosting import hosted, stage_store
from etude.pipeline.models import auxiliary_models, open_model
from etude.pipeline.plans import AgentPlan
from etude.pipeline.progress import progress
from etude.rollouts.gateway.recording import Gateway
from etude.rollouts.runner.shift import Shift
from etude.rollouts.store.interface import PAGE_SIZE, POLL_SECONDS, Store
from etude.rollouts.store.types import Rules
from etude.schema.errors import PassingFault
from etude.schema.layout import CALLS_FILE, ROLLOUTS_FILE, SPANS_FILE
from etude.schema.records import Call, Rollout, Span
from etude.schema.resources import Resource
from etude.schema.sampling import Decoding
from etude.schema.tables import CALLS, ROLLOUTS, SPANS

_ERRORS_SHOWN = 3


@dataclass(frozen=True)
class Policy:
    """What the agent runs with."""

    root: Path
    checkpoint: Path | None  # None is the base model
    decoding: Decoding
    resources: dict[str, Resource]
    for_training: bool = False
    trained_agents: str | None = None


def record(
    plan: AgentPlan,
    requested: list[Rollout],
    policy: Policy,
    *,
    store_path: Path,
    out: Path,
    budget: Budget | None = None,
) -> list[Rollout]:
    """Runs those of `requested` that the store has not finished, and returns them all."""
    with stage_store(plan.runners, store_path) as (store, queue):
        store.release_running(queue)
        # Whatever stopped the last run may have been the cause of these too.
        store.requeue(
            [r.rollout_id for r in store.query(queue=queue) if r.status.is_retried], queue
        )
        tally = _Tally(store, queue, len(requested), plan.task.max_error_rate)
        tally.catch_up()
        if not tally.is_complete:
            _run_agent(plan, requested, policy, tally, budget)
        return _write(store, queue, out)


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
            raise _too_many_errors(self._unscored, self.requested, self.max_error_rate)
        return self.ended - before


def _run_agent(
    plan: AgentPlan, requested: list[Rollout], policy: Policy, tally: _Tally, budget: Budget | None
) -> None:
    store, queue, runners = tally.store, tally.queue, plan.runners
    crew = None if runners.are_external else load_crew(plan.task, runners, policy.root)
    helpers = auxiliary_models(plan.auxiliary_models)
    with ExitStack() as stack:
        if budget:
            budget.check()
            helpers = budget.metered(helpers)
            stack.callback(budget.save)
        model = stack.enter_context(
            open_model(
                plan.model,
                plan.sampler,
                policy.decoding,
                policy.root,
                policy.checkpoint,
                for_training=policy.for_training,
            )
        )
        gateway = Gateway(store, queue, model, helpers, policy.trained_agents)
        rules = Rules(
            runners.timeout_seconds,
            runners.unresponsive_seconds,
            runners.max_attempts,
            plan.task.failure_reward,
            gateway=stack.enter_context(hosted(gateway, runners)),
            model=model.name,
            auxiliary_models=tuple(helpers),
            agent_hash=plan.hashes.get("agent"),
        )
        store.configure(rules, queue)
        store.add_all(queue, requested, store.publish(policy.resources) if policy.resources else 0)
        shift = crew and stack.enter_context(Shift(crew, store, queue))
        label = f"{requested[0].version} on {requested[0].split} tasks"
        at_once = crew.at_once if crew else 1
        advance = stack.enter_context(progress(label, len(requested), tally.ended, at_once))
        renew_at = 0.0
        while not tally.is_complete:
            if time.monotonic() >= renew_at:
                store.configure(rules, queue)
                renew_at = time.monotonic() + rules.unresponsive_seconds / 4
            time.sleep(POLL_SECONDS)
            if shift:
                shift.check()
            for _ in range(tally.catch_up()):
                advance()
            if budget and not tally.is_complete:
                budget.check()


def _write(store: Store, queue: str, out: Path) -> list[Rollout]:
    rollouts = list(store.query(queue=queue))
    spans: list[Span] = []

    def calls() -> Iterator[Call]:
        for start in range(0, len(rollouts), PAGE_SIZE):
            ids = [rollout.rollout_id for rollout in rollouts[start : start + PAGE_SIZE]]
            for transcript in store.transcripts(ids, queue):
                spans.extend(transcript.spans)
                yield from transcript.calls

    ROLLOUTS.write(out / ROLLOUTS_FILE, rollouts)
    CALLS.write(out / CALLS_FILE, calls())
    SPANS.write(out / SPANS_FILE, spans)
    return rollouts


def _too_many_errors(unscored: list[Rollout], requested: int, limit: float) -> PassingFault:
    causes = Counter(r.error or "the agent returned None as its reward" for r in unscored)
    lines = [f"  {count} x {cause}" for cause, count in list(causes.items())[:_ERRORS_SHOWN]]
    return PassingFault(
        f"{len(unscored)} of {requested} rollouts ended without a reward, which is past "
        f"task.max_error_rate ({limit:g}). The first causes:\n" + "\n".join(lines) + "\n"
        "Mend the cause and run the same command. Where the model's reply is to blame, have the "
        "agent return a low reward or raise etude.PolicyFailure."
    )
