"""One round's optimizer steps."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from etude.algorithms.batches import minibatches
from etude.algorithms.importance import Scores, reweigh, sampler_gap
from etude.pipeline.budget import Budget
from etude.pipeline.plans import TrainPlan
from etude.pipeline.progress import progress
from etude.pipeline.saves import Saves
from etude.pipeline.trainers import Trainer, open_trainer
from etude.schema.errors import EtudeError, OutOfBudget
from etude.schema.files import copy, read_json, write_json
from etude.schema.identity import derive_seed
from etude.schema.layout import SAMPLES_FILE
from etude.schema.records import Json, Sample
from etude.schema.tables import SAMPLES

OnSave = Callable[[list[Json]], None]


class SamplerGap(EtudeError):
    """The round's samples are not from the weights that are being trained."""


def update(
    plan: TrainPlan, samples: Path, saves: Saves, root: Path, on_save: OnSave, budget: Budget
) -> None:
    """Takes the steps that are left of one round, and saves its end."""
    batches = minibatches(
        list(SAMPLES.read(samples / SAMPLES_FILE)),
        plan.train.minibatches,
        plan.train.epochs,
        seed=derive_seed(plan.seed, "batches", saves.cursor),
    )
    if batches:
        budget.check()
        with open_trainer(plan, root, saves.checkpoint) as trainer:
            _take_steps(plan, trainer, batches, saves, on_save, budget)
            saves.end_round(trainer.save)
    else:
        saves.end_round(partial(copy, saves.checkpoint))
    on_save(saves.position.steps)


def _take_steps(
    plan: TrainPlan,
    trainer: Trainer,
    batches: list[list[Sample]],
    saves: Saves,
    on_save: OnSave,
    budget: Budget,
) -> None:
    position, cap = saves.position, plan.algorithm.importance_cap
    # One engine agrees with itself, and its first step shows that at no cost.
    is_one_engine = plan.sampled_by == plan.trainer.name
    scores = {} if is_one_engine and not cap else _first_scores(plan, trainer, batches, saves)
    save_at = time.monotonic() + plan.trainer.save_seconds
    with progress("training steps", len(batches), position.batch) as advance:
        for batch in batches[position.batch :]:
            began, step = time.monotonic(), saves.step + 1
            metrics = trainer.step([reweigh(s, scores, cap) for s in batch] if cap else batch, step)
            metrics["seconds"] = time.monotonic() - began
            if scores:
                metrics["sampler_gap"] = sampler_gap(batch, scores)
            elif not position.batch:
                _check_gap(plan, metrics["logprob_gap"])
            position.steps.append({"step": step, "round": position.round, **metrics})
            position.batch += 1
            advance()
            if position.batch == len(batches):
                break
            try:
                budget.check()
            except OutOfBudget:
                saves.save(trainer.save)
                raise
            if (began := time.monotonic()) >= save_at:
                saves.save(trainer.save)
                # Large models are slow to save; that must stay a small share of the time.
                pause = 10 * (time.monotonic() - began) if plan.trainer.save_seconds else 0
                save_at = time.monotonic() + max(plan.trainer.save_seconds, pause)
                on_save(position.steps)


def _first_scores(
    plan: TrainPlan, trainer: Trainer, batches: list[list[Sample]], saves: Saves
) -> Scores:
    """Kept in a file, since a round that resumes no longer has its first weights."""
    samples = {sample.sample_id: sample for batch in batches for sample in batch}
    if not saves.position.batch:
        found = trainer.score(list(samples.values()))
        write_json(saves.scores_file, {"scores": dict(zip(samples, found, strict=True))})
    scores: Scores = read_json(saves.scores_file)["scores"]
    _check_gap(plan, sampler_gap(list(samples.values()), scores))
    return scores


def _check_gap(plan: TrainPlan, gap: float) -> None:
    if not gap <= plan.train.max_logprob_gap:
        raise SamplerGap(
            f"the sampler's log-probabilities are {gap:.3g} from the trainer's on average, which "
            f"is past train.max_logprob_gap ({plan.train.max_logprob_gap:g}) and more than "
            "rounding explains. Nothing was learned from them. The sampler probably has other "
            "weights, or does not report log-probabilities after temperature and top-p. Mend "
            "that. A later round is then collected again by the same command, and a version's "
            "first by `dvc repro --force --single-item collect@VERSION`."
        )
