"""Writes the training, validation and test tasks."""

import logging

from etude.data.splits import make_splits
from etude.pipeline.plans import TasksPlan
from etude.schema.layout import Project
from etude.schema.tables import TASKS

log = logging.getLogger(__name__)


def tasks(project: Project) -> None:
    plan = TasksPlan.read(project.plan("tasks"))
    splits = make_splits(plan.task, plan.data, plan.val_tasks, plan.test_tasks, project.root)
    for split, members in splits.tasks.items():
        TASKS.write(project.tasks(split), members)
    sizes = ", ".join(f"{len(members)} {split}" for split, members in splits.tasks.items())
    log.info("Tasks: %s. Duplicates dropped: %d.", sizes, splits.duplicates)
