"""The `train` stage: turns a version's parent into the version, in one round or several."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from etude.collection.budget import Budget
from etude.collection.collector import RolloutCollector
from etude.collection.sources.base import Round
from etude.collection.sources.registry import source_of
from etude.config.plans import TrainPlan
from etude.history.provenance import Provenance
from etude.schema.errors import NotFound
from etude.schema.files import atomic, copy, read_json, remove, write_jsonl
from etude.schema.identity import path_digest
from etude.schema.layout import LEDGER_FILE, ROLLOUTS_FILE, SHOWN_FILE, STEPS_FILE, Project
from etude.schema.records import Status, Task
from etude.schema.tables import ROLLOUTS, TASKS, are_whole
from etude.schema.version import Version, check_intact, has_lost_optimizer
from etude.tracking.mirror import live_steps
from etude.training.async_rounds import AsyncRounds, lags_in
from etude.training.checkpointer import Checkpointer
from etude.training.learner import Learner, LogprobMismatch, groups_in
from etude.training.placement import LazyTrainer, side_by_side
from etude.training.samples import adapt_round
from etude.utils.work import work_folder


def train(project: Project, version: str) -> None:
    plan = TrainPlan.read(project.plan("train", version))
    parent = project.checkpoint(plan.parent)
    source = source_of(plan.algorithm, project.root)
    if source.algorithm.trains_weights and has_lost_optimizer(parent):
        raise NotFound(
            f"{version} needs the optimizer's state of {plan.parent}, which `keep` or `etude gc` "
            "has freed. Go on from a newer version, or run `dvc repro --force` to train them all "
            "again."
        )
    check_intact(parent)
    read = (project.samples(version), project.tasks("train"))
    inputs = (plan.key, Version.read(parent).id, *map(path_digest, read))
    with work_folder(project, f"train@{version}", *inputs) as work:
        folders = [project.samples(version).parent]
        folders += [work / "rounds" / str(number) for number in range(1, plan.train.online_steps)]
        whole = 1 + len([*takewhile(_is_adapted, folders[1:])])
        checkpointer = Checkpointer(work / "saves", parent, whole)
        position = checkpointer.position
        try:
            if position.round < plan.train.online_steps:
                _train_rounds(project, version, work, folders, checkpointer)
        except LogprobMismatch:
            for stale in (work / "rounds" / str(position.round), *work.glob("later.*")):
                remove(stale)
            raise
        write_jsonl(work / "rounds" / STEPS_FILE, position.steps)
        copy(work / "rounds", project.rounds(version))
        with atomic(project.checkpoint(version)) as checkpoint:
            copy(checkpointer.checkpoint, checkpoint)
            origin, met = Provenance.read(parent) or Provenance(), _tasks_met(project, folders)
            origin.after_training_on(met, are_examples=source.reads_examples).write(checkpoint)


def _tasks_met(project: Project, folders: list[Path]) -> Iterator[Task]:
    for folder in folders:
        for rollout in ROLLOUTS.read(folder / "rollouts" / ROLLOUTS_FILE):
            if rollout.status is not Status.CANCELLED:
                yield Task(rollout.task_id, rollout.task)
        if (file := folder / "rollouts" / SHOWN_FILE).exists():
            shown = set(read_json(file)["tasks"])
            yield from (t for t in TASKS.read(project.tasks("train")) if t.task_id in shown)


def _train_rounds(
    project: Project, name: str, work: Path, folders: list[Path], checkpointer: Checkpointer
) -> None:
    plan, budget = TrainPlan.read(project.plan("train", name)), Budget(project)
    later, staleness = plan.later_rounds, plan.train.max_staleness
    with (
        side_by_side(plan, project.root) as placed,
        LazyTrainer(placed or plan, project.root, persistent=bool(placed)) as trainer,
        ExitStack() as stack,
    ):
        learner = Learner(plan, trainer, checkpointer, budget, live_steps(project, name))
        if placed and trainer.algorithm.trains_weights:
            # Before the sampler, whose replicas fit in whatever room is left.
            budget.check()
            trainer.at(checkpointer.checkpoint)
        ahead = None
        if later:
            taken = {group for f in folders[1:] if _is_adapted(f) for group in groups_in(f)}
            opening = RolloutCollector(later, work / "later.db", budget, bool(placed), taken)
            collector, parent = stack.enter_context(opening), project.checkpoint(plan.parent)
            first = Round(project, later, parent, name, 0, work, project.rollouts(name), collector)
            ahead = AsyncRounds(first, plan.train, collector) if staleness else None
        for number, folder in list(enumerate(folders))[checkpointer.position.round :]:
            out, is_new = folder / "rollouts", number > 0 and not _is_adapted(folder)
            if ahead:
                ahead.sample_with(checkpointer.round_start, number)
                if is_new:
                    ahead.collect(number, out)
            elif is_new and later:
                now = replace(first, checkpoint=checkpointer.checkpoint, number=number, out=out)
                source_of(later.algorithm, project.root).collect(now)
            lags = lags_in(out, checkpointer.weights) if ahead else {}
            if is_new:
                too_old = {rollout for rollout, lag in lags.items() if lag > staleness}
                adapt_round(out, folder / "samples", trainer.algorithm, too_old)
            learner.update(folder, lags)


def _is_adapted(folder: Path) -> bool:
    """A damaged round is written again, from the rollouts that its store still has."""
    return (folder / "samples" / LEDGER_FILE).exists() and are_whole(folder)
