"""One round's optimizer steps."""

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from etude.algorithms.base import Algorithm, TokenValues
from etude.collection.budget import Budget
from etude.config.plans import TrainPlan
from etude.engines.base import Trainer
from etude.schema.errors import CheckFailed, OutOfBudget, Preempted
from etude.schema.files import copy, read_json, write_json
from etude.schema.identity import derive_seed
from etude.schema.layout import ROLLOUTS_FILE, SAMPLES_FILE
from etude.schema.records import Json, Sample, grouped
from etude.schema.tables import SAMPLES, read_columns
from etude.training.checkpointer import Checkpointer
from etude.training.placement import LazyTrainer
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
            lazy_trainer.algorithm,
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
    algorithm: Algorithm,
    trainer: Trainer,
    samples: list[Sample],
    checkpointer: Checkpointer,
    on_save: OnSave,
    budget: Budget,
    lags: Lags,
) -> None:
    position, cap = checkpointer.position, algorithm.needs.importance_cap
    if any(lags.get(sample.rollout_id) for sample in samples):
        cap = cap or _CAP_FOR_LAG
    # Off-policy, the gap is what is to be learned, and no fault to check or make up for.
    is_on_policy = not any(sample.off_policy for sample in samples)
    scores: TokenValues = {}
    if is_on_policy:
        samples, scores = _prepare(plan, algorithm, trainer, samples, checkpointer, bool(cap), lags)
    count, seed = plan.train.minibatches, derive_seed(plan.seed, "batches", checkpointer.cursor)
    if size := algorithm.needs.groups_per_step:
        count = math.ceil(len(grouped(samples)) / size)
    batches = minibatches(samples, count, plan.train.epochs, seed)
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
            elif algorithm.needs.sampler_logprobs and is_on_policy and not position.batch:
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


def _prepare(
    plan: TrainPlan,
    algorithm: Algorithm,
    trainer: Trainer,
    samples: list[Sample],
    checkpointer: Checkpointer,
    reweighs: bool,
    lags: Lags,
) -> tuple[list[Sample], TokenValues]:
    """Adds what follows from the round's first weights. The scores are those to check against."""
    needs = algorithm.needs
    # One engine agrees with itself, and its first step shows that at no cost.
    agrees = plan.sampled_by == plan.trainer.name and not reweighs
    if not needs.first_logprobs and (agrees or not needs.sampler_logprobs):
        return samples, {}
    # Kept in a file, since a round that resumes no longer has its first weights.
    if not checkpointer.position.batch:
        ids = [sample.sample_id for sample in samples]
        found = trainer.compute_logprobs(samples).items()
        write_json(
            checkpointer.scores_file, {k: dict(zip(ids, rows, strict=True)) for k, rows in found}
        )
    first = read_json(checkpointer.scores_file)
    scores = first["logprobs"] if needs.sampler_logprobs else {}
    if scores and (fresh := [sample for sample in samples if not lags.get(sample.rollout_id)]):
        _check_gap(plan, sampler_gap(fresh, scores))
    return algorithm.prepare(samples, first), scores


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


def sampler_gap(samples: Sequence[Sample], scores: TokenValues) -> float:
    return fmean(
        abs(own - sampled)
        for sample in samples
        for sampled, own in zip(
            sample.at_sampled(sample.logprobs), scores[sample.sample_id], strict=True
        )
    )


def reweigh(sample: Sample, scores: TokenValues, cap: float) -> Sample:
    """The sample with truncated importance weights, so that its ratio starts at 1.

    The clipped objective is linear in a positive factor, so the advantage can carry it.
    """
    logprobs = sample.spread(scores[sample.sample_id])
    advantages = [
        advantage * math.exp(min(own - sampled, math.log(cap)))
        for advantage, own, sampled in zip(
            sample.advantages, logprobs, sample.logprobs, strict=True
        )
    ]
    return replace(sample, logprobs=logprobs, advantages=advantages)


def minibatches(samples: list[Sample], count: int, epochs: int, seed: int) -> list[list[Sample]]:
    """Each step's samples. An epoch deals all the groups, whole, into at most `count` steps.

    A group whose advantages are all zero is in none, so it leaves every term of the loss and
    the denominator.
    """
    groups = [g for g in grouped(samples) if any(not s.advantages or any(s.advantages) for s in g)]
    steps = min(count, len(groups))
    batches = []
    for epoch in range(epochs):
        order = random.Random(derive_seed(seed, epoch)).sample(groups, len(groups))
        batches += [[s for group in order[at::steps] for s in group] for at in range(steps)]
    return batches
