"""Turns a version's parent into the version, in one round or several."""

from etude.engines.devices import free_devices
from etude.pipeline.adapt import adapt_round
from etude.pipeline.budget import Budget
from etude.pipeline.collect import collect_round
from etude.pipeline.plans import TrainPlan
from etude.pipeline.publishing.mirror import live_steps
from etude.pipeline.saves import Saves
from etude.pipeline.update import SamplerGap, update
from etude.pipeline.work import work_folder
from etude.schema.errors import InputError
from etude.schema.files import copy, remove, write_jsonl
from etude.schema.identity import path_digest
from etude.schema.layout import LEDGER_FILE, STEPS_FILE, Project
from etude.schema.version import Version, has_lost_optimizer


def train(project: Project, version: str) -> None:
    plan = TrainPlan.read(project.plan("train", version))
    parent = project.checkpoint(plan.parent)
    if plan.algorithm.trains_weights and has_lost_optimizer(parent):
        raise InputError(
            f"{version} needs the optimizer's state of {plan.parent}, which `keep` or `etude gc` "
            "has freed. Go on from a newer version, or run `dvc repro --force` to train them all "
            "again."
        )
    read = (project.samples(version), project.tasks("train"))
    inputs = (plan.key, Version.read(parent).id, *map(path_digest, read))
    show_steps = live_steps(project, version)
    with work_folder(project, f"train@{version}", *inputs) as work:
        saves = Saves(work / "saves", parent)
        for number in range(saves.position.round, plan.train.online_steps):
            folder = work / "rounds" / str(number) if number else project.samples(version).parent
            rollouts, samples = folder / "rollouts", folder / "samples"
            if number and plan.later_rounds:
                free_devices()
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
                    adapt_round(rollouts, samples, plan.algorithm, project.root)
            try:
                update(plan, folder, saves, project.root, show_steps, Budget(project))
            except SamplerGap:
                for stale in (work / "rounds" / str(number), *work.glob(f"round-{number}.*")):
                    remove(stale)
                raise
        write_jsonl(work / "rounds" / STEPS_FILE, saves.position.steps)
        copy(work / "rounds", project.rounds(version))
        copy(saves.checkpoint, project.checkpoint(version))
