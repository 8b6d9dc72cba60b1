"""The `collect` stage: gathers the rollouts of a version's first round."""

from etude.collection.sources.base import Round
from etude.collection.sources.registry import source_of
from etude.config.plans import CollectPlan
from etude.schema.identity import file_digest
from etude.schema.layout import Project
from etude.schema.version import Version
from etude.utils.work import work_folder


def collect(project: Project, version: str) -> None:
    plan = CollectPlan.read(project.plan("collect", version))
    checkpoint = project.checkpoint(plan.parent)
    inputs = (plan.key, Version.read(checkpoint).id, file_digest(project.tasks("train")))
    with work_folder(project, f"collect@{version}", *inputs) as work:
        first = Round(project, plan, checkpoint, plan.parent, 0, work, project.rollouts(version))
        source_of(plan.algorithm, project.root).collect(first)
