"""Scores a version on the validation tasks."""

import logging
from pathlib import Path

from etude.evaluate.scores import summarize
from etude.pipeline.plans import EvaluatePlan
from etude.pipeline.record import Policy, record
from etude.pipeline.track import show_version
from etude.pipeline.work import work_folder
from etude.schema.files import write_json, write_text
from etude.schema.identity import derive_seed, digest, file_digest
from etude.schema.layout import METRICS_FILE, Project
from etude.schema.records import Rollout, Split
from etude.schema.resources import read_resources
from etude.schema.tables import TASKS
from etude.schema.version import Version

log = logging.getLogger(__name__)


def evaluate(project: Project, version: str) -> None:
    plan = EvaluatePlan.read(project.plan("evaluate"))
    version_id = Version.read(project.checkpoint(version)).id
    out = project.evaluation(version)
    inputs = (plan.key, file_digest(project.tasks("val")), version_id)
    with work_folder(project, f"evaluate@{version}", *inputs) as work:
        rollouts = run_held_out(project, plan, version, "val", work, out)
        metrics = summarize(rollouts, plan.task.failure_reward)
        write_json(out / METRICS_FILE, metrics)
        write_json(project.score(version), {"version_id": version_id, "reward": metrics["reward"]})
        # The next collect depends on this: it waits for the evaluation, but not on its result.
        write_text(out / "version_id.txt", version_id + "\n")
    log.info("%s scores %.3f on %d validation tasks.", version, metrics["reward"], metrics["tasks"])
    show_version(project, version)


def run_held_out(
    project: Project, plan: EvaluatePlan, version: str, split: Split, work: Path, out: Path
) -> list[Rollout]:
    """Every version meets a task with the same seeds, which pairs their results."""
    checkpoint = project.checkpoint(version)
    weights_id = Version.read(checkpoint).weights_id
    requested = [
        Rollout(
            rollout_id=f"{digest(weights_id, task.task_id)}-{sample}",
            task_id=task.task_id,
            group_id=digest(weights_id, task.task_id),
            version=version,
            split=split,
            round=0,
            seed=derive_seed(plan.seed, task.task_id, sample),
            task=task.fields,
        )
        for task in TASKS.read(project.tasks(split))
        for sample in range(plan.samples)
    ]
    policy = Policy(project.root, checkpoint, plan.decoding.decoding, read_resources(checkpoint))
    store_path = work / f"{version}-{Version.read(checkpoint).id}.db"
    return record(plan, requested, policy, store_path=store_path, out=out)
