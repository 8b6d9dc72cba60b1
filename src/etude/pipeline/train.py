"""Turns a version's parent into the version, in one round or several."""

import gc
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from etude.algorithms.batches import minibatches
from etude.pipeline.adapt import adapt_round
from etude.pipeline.collect import collect_round
from etude.pipeline.plans import TrainPlan
from etude.pipeline.progress import progress
from etude.pipeline.saves import Saves
from etude.pipeline.track import live_steps
from etude.pipeline.work import work_folder
from etude.schema.files import copy, write_jsonl
from etude.schema.identity import derive_seed, file_digest
from etude.schema.layout import LEDGER_FILE, SAMPLES_FILE, STEPS_FILE, Project
from etude.schema.records import Json
from etude.schema.tables import SAMPLES
from etude.schema.version import Version


def train(project: Project, version: str) -> None:
    plan = TrainPlan.read(project.plan("train", version))
    parent = project.checkpoint(plan.parent)
    read = (project.samples(version) / SAMPLES_FILE, project.tasks("train"))
    inputs = (plan.key, Version.read(parent).id, *map(file_digest, read))
    show_steps = live_steps(project, version)
    with work_folder(project, f"train@{version}", *inputs) as work:
        saves = Saves(work / "saves", parent, plan.tasks_per_round)
        for number in range(saves.position.round, plan.train.online_steps):
            samples = project.samples(version)
            if number and plan.later_rounds:
                # Models hold reference cycles, and the last round's would otherwise pile up.
                gc.collect()
                rollouts, samples = (
                    work / "rounds" / str(number) / f for f in ("rollouts", "samples")
                )
                if not (samples / LEDGER_FILE).exists():
                    collect_round(
                        project,
                        plan.later_rounds,
                        saves.checkpoint,
                        version,
                        number,
                        work,
                        rollouts,
                    )
                    adapt_round(rollouts, samples, plan.algorithm.name)
            update(plan, samples, saves, project.root, show_steps)
        write_jsonl(work / "rounds" / STEPS_FILE, saves.position.steps)
        copy(work / "rounds", project.rounds(version))
        copy(saves.checkpoint, project.checkpoint(version))


def update(
    plan: TrainPlan, samples: Path, saves: Saves, root: Path, on_save: Callable[[list[Json]], None]
) -> None:
    """Takes the steps that are left of one round, and saves its end."""
    position = saves.position
    batches = minibatches(
        list(SAMPLES.read(samples / SAMPLES_FILE)),
        plan.train.minibatches,
        plan.train.epochs,
        seed=derive_seed(plan.seed, "batches", saves.cursor),
    )
    write_state: Callable[[Path], None] = partial(copy, saves.checkpoint)
    if batches:
        from etude.engines.embedded.trainer import EmbeddedTrainer

        trainer = EmbeddedTrainer(
            plan.model, plan.algorithm, plan.trainer, plan.train, root, saves.checkpoint
        )
        write_state = trainer.save
        save_at = time.monotonic() + plan.trainer.save_seconds
        with progress("training steps", len(batches), position.batch) as advance:
            for batch in batches[position.batch :]:
                began, step = time.monotonic(), saves.step + 1
                metrics = trainer.step(batch, step) | {"seconds": time.monotonic() - began}
                position.steps.append({"step": step, "round": position.round, **metrics})
                position.batch += 1
                advance()
                if (began := time.monotonic()) >= save_at and position.batch < len(batches):
                    saves.save(write_state)
                    # Large models are slow to save; that must stay a small share of the time.
                    pause = 10 * (time.monotonic() - began) if plan.trainer.save_seconds else 0
                    save_at = time.monotonic() + max(plan.trainer.save_seconds, pause)
                    on_save(position.steps)
    position.round, position.batch = position.round + 1, 0
    saves.save(write_state)
    on_save(position.steps)
