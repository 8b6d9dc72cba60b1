"""Writes the training, validation and test tasks."""

import logging

from etude.config.settings import Settings
from etude.data.splits import Splits, make_splits
from etude.history.folder import History
from etude.history.splits import recall
from etude.pipeline.plans import TasksPlan
from etude.schema.layout import Project
from etude.schema.tables import TASKS

log = logging.getLogger(__name__)


def tasks(project: Project) -> None:
    plan = TasksPlan.read(project.plan("tasks"))
    past = recall(History.of(project), plan.data)
    splits = make_splits(plan.task, plan.data, plan.val_tasks, plan.test_tasks, project.root, past)
    for split, members in splits.tasks.items():
        TASKS.write(project.tasks(split), members)
    sizes = ", ".join(f"{len(members)} {split}" for split, members in splits.tasks.items())
    log.info("Tasks: %s. Duplicates dropped: %d.", sizes, splits.duplicates)
    for sentence in splits.repeats:
        log.warning("Warning: %s", sentence)
    if splits.unused:
        log.info("Unused, since they must be held out and their split is full: %d.", splits.unused)


def splits_of(project: Project, run: Settings) -> Splits:
    past = recall(History.of(project), run.data)
    sizes = run.evaluate.val_tasks, run.evaluate.test_tasks
    return make_splits(run.task, run.data, *sizes, project.root, past)
