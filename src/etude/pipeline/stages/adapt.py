"""The `adapt` stage: turns a version's first rollouts into samples."""

from etude.algorithms.registry import algorithm_of
from etude.config.plans import AdaptPlan
from etude.schema.layout import Project
from etude.training.samples import adapt_round


def adapt(project: Project, version: str) -> None:
    plan = AdaptPlan.read(project.plan("adapt", version))
    algorithm = algorithm_of(plan.algorithm, project.root)
    adapt_round(project.rollouts(version), project.samples(version), algorithm)
