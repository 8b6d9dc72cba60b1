"""Turns a round's rollouts into messages, token samples and the ledger."""

import logging
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

from etude.adapt.messages import to_conversations
from etude.adapt.samples import calls_by_rollout, to_samples, trainable_calls
from etude.algorithms.choice import choose
from etude.config.algorithm import AlgorithmSettings
from etude.pipeline.plans import AdaptPlan
from etude.schema import layout
from etude.schema.files import write_json, write_jsonl
from etude.schema.layout import Project
from etude.schema.memory import read_memory, write_memory
from etude.schema.records import Choices
from etude.schema.resources import read_resources, write_resources
from etude.schema.tables import CALLS, ROLLOUTS, SAMPLES

log = logging.getLogger(__name__)

_ADVICE = {
    "tied_rewards": "rollouts of the same task all scored the same. Try other tasks, a finer "
    "reward, or a higher collect.temperature or collect.group_size",
    "no_trainable_calls": "the agent did not call llm.base_url, or asked for temperature 0, or "
    "collect.trained_agents matches none of its names; or a teacher's conversations are longer "
    "than model.max_model_len",
    "not_best": "no rollout scored well enough to imitate. Lower algorithm.min_reward, or start "
    "from a teacher or a file",
    "too_long": "the examples are longer than model.max_model_len",
    "too_old": "they took longer than train.max_staleness rounds. Raise it",
    "held_out": "the examples are validation or test tasks",
}


def adapt(project: Project, version: str) -> None:
    plan = AdaptPlan.read(project.plan("adapt", version))
    adapt_round(project.rollouts(version), project.samples(version), plan.algorithm, project.root)


def adapt_round(
    source: Path, out: Path, algorithm: AlgorithmSettings, root: Path, too_old: Collection[str] = ()
) -> None:
    rollouts = list(ROLLOUTS.read(source / layout.ROLLOUTS_FILE))
    calls = calls_by_rollout(CALLS.read(source / layout.CALLS_FILE))
    trainable = trainable_calls(calls)
    # They are no part of their groups' baselines either.
    fresh = [r for r in rollouts if r.rollout_id not in too_old or r.reward is None]
    choices: Choices = dict.fromkeys(too_old, "too_old")
    choices |= choose(fresh, trainable, algorithm, root, memory := read_memory(source))
    samples, ledger = to_samples(rollouts, trainable, choices, algorithm.weighting)
    # What the round found, beside its samples.
    write_resources(out, read_resources(source))
    write_memory(out, memory)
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
    if algorithm.searches:
        return
    left_out = ", ".join(f"{count} {reason}" for reason, count in ledger.left_out.items())
    log.info(
        "Training on %d of %d rollouts. Left out: %s.",
        ledger.trained,
        ledger.requested,
        left_out or "none",
    )
    if not ledger.trained and algorithm.trains_weights:
        reason = max(ledger.left_out, key=ledger.left_out.__getitem__)
        log.warning("Warning: nothing to learn from: %s.", _ADVICE.get(reason, reason))
