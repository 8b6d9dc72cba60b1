"""Runs the agent with a version's parent on the next training tasks."""

import logging
from pathlib import Path
from statistics import fmean

from etude.data.splits import draw
from etude.pipeline.budget import Budget
from etude.pipeline.plans import CollectPlan
from etude.pipeline.record import Policy, record
from etude.pipeline.work import work_folder
from etude.schema.identity import derive_seed, digest, file_digest
from etude.schema.layout import Project
from etude.schema.records import Rollout, Status
from etude.schema.resources import read_resources
from etude.schema.tables import TASKS
from etude.schema.version import Version

log = logging.getLogger(__name__)


def collect(project: Project, version: str) -> None:
    plan = CollectPlan.read(project.plan("collect", version))
    checkpoint = project.checkpoint(plan.parent)
    inputs = (plan.key, Version.read(checkpoint).id, file_digest(project.tasks("train")))
    with work_folder(project, f"collect@{version}", *inputs) as work:
        collect_round(project, plan, checkpoint, plan.parent, 0, work, project.rollouts(version))


def collect_round(
    project: Project,
    plan: CollectPlan,
    checkpoint: Path,
    name: str,
    round_number: int,
    work: Path,
    out: Path,
) -> None:
    """The tasks and the seeds follow from the checkpoint's cursor, never from a name."""
    sampled_with = Version.read(checkpoint)
    pool = list(TASKS.read(project.tasks("train")))
    tasks = draw(pool, plan.seed, sampled_with.cursor, plan.collect.tasks)
    requested = []
    for position, task in enumerate(tasks, sampled_with.cursor):
        group_id = digest(plan.seed, sampled_with.weights_id, position, task.task_id)
        requested += [
            Rollout(
                rollout_id=f"{group_id}-{member}",
                task_id=task.task_id,
                group_id=group_id,
                version=name,
                split="train",
                round=round_number,
                seed=derive_seed(plan.seed, "train", position, member),
                task=task.fields,
            )
            for member in range(plan.collect.group_size)
        ]
    policy = Policy(
        project.root,
        checkpoint,
        plan.collect.decoding,
        read_resources(checkpoint),
        for_training=plan.needs_ids,
        trained_agents=plan.collect.trained_agents,
    )
    store_path = work / f"round-{round_number}.db"
    rollouts = record(
        plan, requested, policy, store_path=store_path, out=out, budget=Budget(project)
    )
    if rewards := [rollout.reward for rollout in rollouts if rollout.reward is not None]:
        log.info("Mean reward of %d scored rollouts: %.3f.", len(rewards), fmean(rewards))
        earned = [
            r.reward for r in rollouts if r.status is Status.SUCCEEDED and r.reward is not None
        ]
        if earned and max(rewards) > max(earned):
            log.warning("Warning: failing scored best of all. Lower task.failure_reward.")
