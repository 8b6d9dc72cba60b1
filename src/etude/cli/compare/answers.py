"""Finds what two versions answer to a sample of the validation tasks. It reads no test task."""

import logging
import random
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from etude.config.plans import EvaluatePlan
from etude.engines.machine import free_devices
from etude.evaluation.targets import EvalTarget, of_champion, of_checkpoint
from etude.history.lookup import check_version, find_champion, name_in_run
from etude.pipeline.stages.evaluate import evaluation_key
from etude.schema.errors import NotFound
from etude.schema.files import read_json
from etude.schema.layout import CHAMPION, ROLLOUTS_FILE, START, Project
from etude.schema.records import Task
from etude.schema.resources import read_resources
from etude.schema.tables import ROLLOUTS, TASKS, read_transcripts
from etude.schema.transcripts import Transcript

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskTranscripts:
    """A task, with each version's transcript of it."""

    task: Task
    transcripts: list[Transcript]  # one of each version, with the same seed


def answers(project: Project, names: list[str], count: int, seed: int) -> list[TaskTranscripts]:
    plan = EvaluatePlan.read(project.plan("evaluate"))
    pool = sorted(TASKS.read(project.tasks("val")), key=lambda task: task.task_id)
    # So that asking for more tasks keeps the first ones.
    random.Random(seed).shuffle(pool)
    tasks = pool[:count]
    records = [_record(project, plan, name) for name in names]
    if all(records):
        sides = [_read(folder, tasks) for folder in records if folder]
    else:
        # Both, since the agent may have been edited since the other's were recorded.
        lacking = " and ".join(n for n, folder in zip(names, records, strict=True) if not folder)
        _check_agent_is_at_hand(plan, lacking)
        once = plan.model_copy(update={"samples": 1})
        targets = [_target(project, once, name) for name in names]
        log.info("This run has no validation rollouts of %s, so the agent runs now.", lacking)
        sides = [_run(project, target, tasks) for target in targets]
    return [TaskTranscripts(task, [side[task.task_id] for side in sides]) for task in tasks]


def _record(project: Project, plan: EvaluatePlan, name: str) -> Path | None:
    """The version's validation rollouts, if they are of the present tasks and settings."""
    if (own := name_in_run(project, find_champion(project)) if name == CHAMPION else name) is None:
        return None
    if name != CHAMPION:
        check_version(project, own, plan.model)
    score, folder = project.score(own), project.evaluation(own)
    if not (score.exists() and (folder / ROLLOUTS_FILE).exists()):
        return None
    return folder if read_json(score)["key"] == evaluation_key(project, plan, own) else None


def _check_agent_is_at_hand(plan: EvaluatePlan, lacking: str) -> None:
    references = filter(None, [plan.task.agent, plan.task.judge, *plan.task.hooks])
    if any(reference.startswith("<") for reference in references):
        raise NotFound(
            f"this run has no validation rollouts of {lacking}, and its agent was passed to "
            "`tune`, so it cannot be run from here. Compare versions that were evaluated."
        )


def _target(project: Project, plan: EvaluatePlan, name: str) -> EvalTarget:
    if name == CHAMPION:
        resources = read_resources(project.checkpoint(START))
        return of_champion(find_champion(project), plan, resources, project.root)
    return of_checkpoint(name, plan, project.checkpoint(name))


def _run(project: Project, target: EvalTarget, tasks: list[Task]) -> dict[str, Transcript]:
    # What the agent prints is no part of the comparison.
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        out = Path(folder, "out")
        target.run(tasks, "val", project.root, work=Path(folder), out=out)
        free_devices()
        return _read(out, tasks)


def _read(folder: Path, tasks: list[Task]) -> dict[str, Transcript]:
    """Each task's transcript: of its samples, the one with the lowest seed."""
    rollouts = sorted(ROLLOUTS.read(folder / ROLLOUTS_FILE), key=lambda rollout: -rollout.seed)
    by_task = {rollout.task_id: rollout.rollout_id for rollout in rollouts}
    found = read_transcripts(folder, {by_task[task.task_id] for task in tasks})
    return {transcript.rollout.task_id: transcript for transcript in found}
