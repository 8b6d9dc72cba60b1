"""One round's optimizer steps."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from etude.algorithms.batches import minibatches
from etude.algorithms.importance import Scores, reweigh, sampler_gap
from etude.algorithms.ppo import with_advantages
from etude.collection.budget import Budget
from etude.config.plans import TrainPlan
from etude.schema.errors import CheckFailed, OutOfBudget, Preempted
from etude.schema.files import copy, read_json, write_json
from etude.schema.identity import derive_seed
from etude.schema.layout import ROLLOUTS_FILE, SAMPLES_FILE
from etude.schema.records import Json, Sample
from etude.schema.tables import SAMPLES, read_columns
from etude.training.checkpointer import Checkpointer
from etude.training.lazy_trainer import LazyTrainer, Trainer
from etude.utils.progress import progress

OnSave = Callable[[list[Json]], None]
Lags = Mapping[str, int]  # in rounds, by rollout id; empty where sampling waits for training

_CAP_FOR_LAG = 2.0


class SamplerGap(CheckFailed):
    """The round's samples are not from the weights that are being trained."""


def update(
    plan: TrainPlan,
    folder: Path,
    checkpointer: Checkpointer,
    lazy_trainer: LazyTrainer,
    on_save: OnSave,
    budget: Budget,
    lags: Lags,
) -> None:
    """Takes the steps that are left of the round in `folder`, and saves its end."""
    samples = list(SAMPLES.read(folder / "samples" / SAMPLES_FILE))
    drawn = len(groups_in(folder))
    if samples:
        budget.check()
        _take_steps(
            plan,
            lazy_trainer.at(checkpointer.checkpoint),
            samples,
            checkpointer,
            on_save,
            budget,
            lags,
        )
        checkpointer.end_round(
            lazy_trainer.at(checkpointer.checkpoint).save, drawn, folder / "samples"
        )
        lazy_trainer.end_round()
    else:
        checkpointer.end_round(partial(copy, checkpointer.checkpoint), drawn, folder / "samples")
    on_save(checkpointer.position.steps)


def groups_in(folder: Path) -> set[str]:
    return set(read_columns(folder / "rollouts" / ROLLOUTS_FILE, "group_id")[0].to_pylist())


def _take_steps(
    plan: TrainPlan,
    trainer: Trainer,
    samples: list[Sample],
    checkpointer: Checkpointer,
    on_save: OnSave,
    budget: Budget,
    lags: Lags,
) -> None:
    position, cap = checkpointer.position, plan.algorithm.importance_cap
    if any(lags.get(sample.rollout_id) for sample in samples):
        cap = cap or _CAP_FOR_LAG
    # Off-policy, the gap is what is to be learned, and no fault to check or make up for.
    is_on_policy = not any(sample.off_policy for sample in samples)
    scores: Scores = {}
    if is_on_policy:
        samples, scores = _prepare(plan, trainer, samples, checkpointer, bool(cap), lags)
    batches = _batches(plan, samples, checkpointer.cursor)
    save_at = time.monotonic() + plan.trainer.save_seconds
    with progress("training steps", len(batches), position.batch) as advance:
        for batch in batches[position.batch :]:
            began, step = time.monotonic(), checkpointer.step + 1
            weighed = [reweigh(s, scores, cap) for s in batch] if cap and scores else batch
            metrics = trainer.step(weighed, step)
            metrics["seconds"] = time.monotonic() - began
            if lags:
                metrics["lag"] = fmean(lags[sample.rollout_id] for sample in batch)
            if scores:
                metrics["sampler_gap"] = sampler_gap(batch, scores)
            elif plan.algorithm.is_policy_gradient and is_on_policy and not position.batch:
                _check_gap(plan, metrics["logprob_gap"])
            position.steps.append({"step": step, "round": position.round, **metrics})
            position.batch += 1
            advance()
            if position.batch == len(batches):
                break
            try:
                budget.check()
            except (OutOfBudget, Preempted):
                checkpointer.save(trainer.save)
                raise
            if (began := time.monotonic()) >= save_at:
                checkpointer.save(trainer.save)
                # Large models are slow to save; that must stay a small share of the time.
                pause = 10 * (time.monotonic() - began) if plan.trainer.save_seconds else 0
                save_at = time.monotonic() + max(plan.trainer.save_seconds, pause)
                on_save(position.steps)


def _batches(plan: TrainPlan, samples: list[Sample], cursor: int) -> list[list[Sample]]:
    count = plan.train.minibatches
    if plan.algorithm.file:
        count = math.ceil(len({sample.group_id for sample in samples}) / plan.algorithm.batch_size)
    return minibatches(samples, count, plan.train.epochs, derive_seed(plan.seed, "batches", cursor))


def _prepare(
    plan: TrainPlan,
    trainer: Trainer,
    samples: list[Sample],
    checkpointer: Checkpointer,
    reweighs: bool,
    lags: Lags,
) -> tuple[list[Sample], Scores]:
    """Adds what follows from the round's first weights. The scores are those to check against."""
    algorithm = plan.algorithm
    # One engine agrees with itself, and its first step shows that at no cost.
    agrees = plan.sampled_by == plan.trainer.name and not reweighs
    if algorithm.name == "sft" or (algorithm.compares_rollouts and agrees):
        return samples, {}
    # Kept in a file, since a round that resumes no longer has its first weights.
    if not checkpointer.position.batch:
        ids = [sample.sample_id for sample in samples]
        found = trainer.compute_logprobs(samples).items()
        write_json(
            checkpointer.scores_file, {k: dict(zip(ids, rows, strict=True)) for k, rows in found}
        )
    first = read_json(checkpointer.scores_file)
    scores: Scores = first["logprobs"]
    if algorithm.name == "dpo":
        return [replace(s, logprobs=s.spread(scores[s.sample_id])) for s in samples], {}
    if fresh := [sample for sample in samples if not lags.get(sample.rollout_id)]:
        _check_gap(plan, sampler_gap(fresh, scores))
    if algorithm.name == "ppo":
        samples = with_advantages(samples, first["values"], algorithm)
    return samples, scores


def _check_gap(plan: TrainPlan, gap: float) -> None:
    if not gap <= plan.train.max_logprob_gap:
        raise SamplerGap(
            f"the sampler's log-probabilities are {gap:.3g} from the trainer's on average, which "
            f"is past train.max_logprob_gap ({plan.train.max_logprob_gap:g}) and more than "
            "rounding explains. Nothing was learned from them. The sampler probably has other "
            "weights, or does not report log-probabilities after temperature and top-p. Fix "
            "that. A later round is then collected again by the same command, and a version's "
            "first by `dvc repro --force --single-item collect@VERSION`."
        )
