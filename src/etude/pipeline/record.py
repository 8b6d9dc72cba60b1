"""Runs the agent with a checkpoint, and writes what happened. Collect and evaluate share it."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from etude.config.references import resolve_function
from etude.pipeline.plans import AgentPlan
from etude.pipeline.progress import progress
from etude.rollouts.gateway import Gateway
from etude.rollouts.runner import Runner
from etude.rollouts.store import Store
from etude.schema.errors import EtudeError
from etude.schema.layout import CALLS_FILE, ROLLOUTS_FILE, SPANS_FILE
from etude.schema.records import Rollout
from etude.schema.sampling import Decoding
from etude.schema.tables import CALLS, ROLLOUTS, SPANS

_ERRORS_SHOWN = 3


def record(
    plan: AgentPlan,
    requested: list[Rollout],
    decoding: Decoding,
    *,
    root: Path,
    checkpoint: Path,
    store_path: Path,
    out: Path,
) -> list[Rollout]:
    """Runs those of `requested` that the store has not finished, and returns them all."""
    with closing(Store(store_path)) as store:
        store.enqueue(requested)
        store.release_running()
        finished = [rollout for rollout in store.rollouts() if rollout.status.is_final]
        unscored = [rollout for rollout in finished if rollout.reward is None]

        def check_error_rate() -> None:
            if len(unscored) > plan.task.max_error_rate * len(requested):
                # So that the next run, once the cause is mended, tries them again.
                store.requeue(rollout.rollout_id for rollout in unscored)
                raise _too_many_errors(unscored, len(requested), plan.task.max_error_rate)

        check_error_rate()
        if len(finished) < len(requested):
            label = f"{requested[0].version} on {requested[0].split} tasks"
            with progress(
                label, len(requested), len(finished), plan.runners.concurrency
            ) as advance:

                def on_finished(rollout: Rollout) -> None:
                    advance()
                    if rollout.reward is None:
                        unscored.append(rollout)
                        check_error_rate()

                _run_agent(plan, store, decoding, root, checkpoint, on_finished)
        rollouts = list(store.rollouts())
        ROLLOUTS.write(out / ROLLOUTS_FILE, rollouts)
        CALLS.write(out / CALLS_FILE, store.calls())
        SPANS.write(out / SPANS_FILE, store.spans())
    return rollouts


def _run_agent(
    plan: AgentPlan,
    store: Store,
    decoding: Decoding,
    root: Path,
    checkpoint: Path,
    on_finished: Callable[[Rollout], None],
) -> None:
    from etude.engines.embedded.policy import open_policy

    agent = resolve_function(plan.task.agent, root)
    with open_policy(plan.model, plan.sampler, root, checkpoint) as policy:
        gateway = Gateway(store, policy, decoding)
        Runner(agent, store, gateway, plan.runners, plan.task.failure_reward).drain(on_finished)


def _too_many_errors(unscored: list[Rollout], requested: int, limit: float) -> EtudeError:
    causes = Counter(r.error or "the agent returned None or NaN as its reward" for r in unscored)
    lines = [f"  {count} x {cause}" for cause, count in list(causes.items())[:_ERRORS_SHOWN]]
    return EtudeError(
        f"{len(unscored)} of {requested} rollouts ended without a reward, which is past "
        f"task.max_error_rate ({limit:g}). The first causes:\n" + "\n".join(lines) + "\n"
        "Mend the cause and run the same command. Where the model's reply is to blame, have the "
        "agent return a low reward or raise etude.PolicyFailure."
    )
