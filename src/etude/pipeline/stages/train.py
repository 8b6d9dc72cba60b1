"""The `train` stage: turns a version's parent into the version, in one round or several."""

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
from etude.schema.files import atomic, copy, link, remove, write_jsonl
from etude.schema.identity import path_digest
from etude.schema.layout import STEPS_FILE, Project
from etude.schema.version import Version, check_intact, has_lost_optimizer
from etude.tracking.mirror import live_steps
from etude.training.async_rounds import AsyncRounds, lags_in
from etude.training.checkpointer import Checkpointer
from etude.training.learner import Learner, LogprobMismatch, groups_in
from etude.training.placement import LazyTrainer, side_by_side
from etude.training.rounds import is_adapted, tasks_met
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
        whole = 1 + len([*takewhile(is_adapted, folders[1:])])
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
            link(checkpointer.checkpoint, checkpoint)
            origin, met = Provenance.read(parent) or Provenance(), tasks_met(project, folders)
            origin.after_training_on(met, are_examples=source.reads_examples).write(checkpoint)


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
        stack.enter_context(learner.saving_if_stopped())
        if placed and trainer.algorithm.trains_weights:
            # Before the sampler, whose replicas fit in whatever room is left.
            budget.check()
            trainer.at(checkpointer.checkpoint)
        ahead = None
        if later:
            taken = {group for f in folders[1:] if is_adapted(f) for group in groups_in(f)}
            opening = RolloutCollector(later, work / "later.db", budget, bool(placed), taken)
            collector, parent = stack.enter_context(opening), project.checkpoint(plan.parent)
            first = Round(project, later, parent, name, 0, work, project.rollouts(name), collector)
            ahead = AsyncRounds(first, plan.train, collector) if staleness else None
        for number, folder in list(enumerate(folders))[checkpointer.position.round :]:
            out, is_new = folder / "rollouts", number > 0 and not is_adapted(folder)
            if ahead:
                # Not with the weights of a round that is only being trained again.
                if is_new or not any(map(is_adapted, folders[number + 1 : number + 2])):
                    ahead.sample_with(checkpointer.round_start, number)
                if is_new:
                    ahead.collect(number, out)
            elif is_new and later:
                now = replace(first, checkpoint=checkpointer.checkpoint, number=number, out=out)
                now = replace(now, weights_id=checkpointer.first_weights)
                source_of(later.algorithm, project.root).collect(now)
            lags = lags_in(out, checkpointer.rounds_by_weights, number) if ahead else {}
            if is_new:
                too_old = {rollout for rollout, lag in lags.items() if lag > staleness}
                adapt_round(out, folder / "samples", trainer.algorithm, too_old)
            learner.update(folder, lags)
