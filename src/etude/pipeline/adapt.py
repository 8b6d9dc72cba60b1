"""Turns a round's rollouts into messages, token samples and the ledger."""

import logging
from dataclasses import asdict
from pathlib import Path

from etude.adapt.messages import to_conversations
from etude.adapt.samples import calls_by_rollout, to_samples
from etude.algorithms.grpo import advantages
from etude.pipeline.plans import AdaptPlan
from etude.schema import layout
from etude.schema.files import write_json, write_jsonl
from etude.schema.layout import Project
from etude.schema.records import Ledger, Sample
from etude.schema.tables import CALLS, ROLLOUTS, SAMPLES

log = logging.getLogger(__name__)

_ADVICE = {
    "tied_rewards": "rollouts of the same task all scored the same. Try other tasks, a finer "
    "reward, or a higher collect.temperature or collect.group_size",
    "no_trainable_calls": "the agent did not call llm.base_url, or asked for temperature 0, or "
    "collect.trained_agents matches none of its names",
}


def adapt(project: Project, version: str) -> None:
    plan = AdaptPlan.read(project.plan("adapt", version))
    adapt_round(project.rollouts(version), project.samples(version), plan.algorithm)


def adapt_round(source: Path, out: Path, algorithm: str) -> None:
    rollouts = list(ROLLOUTS.read(source / layout.ROLLOUTS_FILE))
    calls = calls_by_rollout(CALLS.read(source / layout.CALLS_FILE))
    if algorithm == "baseline":
        samples: list[Sample] = []
        ledger = Ledger(len(rollouts), 0, {"baseline": len(rollouts)}, 0)
    else:
        samples, ledger = to_samples(rollouts, calls, advantages(rollouts))
    SAMPLES.write(out / layout.SAMPLES_FILE, samples)
    write_jsonl(
        out / layout.MESSAGES_FILE,
        (
            conversation
            for rollout in rollouts
            for conversation in to_conversations(calls.get(rollout.rollout_id, []))
        ),
    )
    write_json(out / layout.LEDGER_FILE, asdict(ledger))
    left_out = ", ".join(f"{count} {reason}" for reason, count in ledger.left_out.items())
    log.info(
        "Training on %d of %d rollouts. Left out: %s.",
        ledger.trained,
        ledger.requested,
        left_out or "none",
    )
    if not ledger.trained and algorithm != "baseline":
        reason = max(ledger.left_out, key=ledger.left_out.__getitem__)
        log.warning("Warning: nothing to learn from: %s.", _ADVICE.get(reason, reason))
