"""Ends a run whose budget is used up, with the versions that it has finished."""

import logging

from etude.config.plans import ReportPlan, TrackPlan
from etude.pipeline.stages.evaluate import evaluation_key, recipe
from etude.schema.files import read_json
from etude.schema.layout import START, Project
from etude.schema.version import VERSION_FILE, Version

log = logging.getLogger(__name__)


def shorten(project: Project, stopped: str, reason: str) -> None:
    """Takes the unfinished versions out of the plans of `report` and `track`, until `plan` runs."""
    report = ReportPlan.read(project.plan("report"))
    track = TrackPlan.read(project.plan("track"))
    ancestors = [stopped]
    while ancestors[-1] != START:
        ancestors.append(report.parents[ancestors[-1]])
    parents: dict[str, str] = {}
    for name, parent in report.parents.items():
        could_be = name != stopped and parent in (START, *parents)
        if could_be and (name in ancestors or _is_current(project, report, name)):
            parents[name] = parent
    note = f"Stopped in {stopped}: {reason}"
    report.model_copy(update={"parents": parents, "stopped": note}).write(project.plan("report"))
    kept = {name: track.version_params[name] for name in (START, *parents)}
    track.model_copy(update={"version_params": kept}).write(project.plan("track"))
    log.warning("%s The gate takes what is finished: %s.", note, ", ".join(kept))


def _is_current(project: Project, plan: ReportPlan, name: str) -> bool:
    """Files on another branch may be left from an earlier run."""
    checkpoint, score = project.checkpoint(name), project.score(name)
    if not ((checkpoint / VERSION_FILE).exists() and score.exists()):
        return False
    parent = Version.read(project.checkpoint(plan.parents[name]))
    now = {"key": evaluation_key(project, plan.evaluation, name), "recipe": recipe(project, name)}
    is_scored = now.items() <= read_json(score).items()
    return is_scored and Version.read(checkpoint).parent == parent.id
