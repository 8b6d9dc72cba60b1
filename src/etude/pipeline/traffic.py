"""Traffic in the pipeline: the log's cut for `plan`, and its freezing for `tasks`."""

import logging
from contextlib import closing

from etude.config.plans import TasksPlan, TrafficCut
from etude.config.settings import TrafficSettings
from etude.schema.errors import NotFound
from etude.schema.files import write_json
from etude.schema.layout import Project
from etude.schema.records import Split, Task
from etude.schema.tables import TASKS
from etude.traffic.cut import Survey, find_cut, survey
from etude.traffic.episodes import read_episodes
from etude.traffic.log import LOG_FILE, TrafficLog
from etude.traffic.retention import expire
from etude.traffic.snapshot import write_snapshot
from etude.traffic.tasks import draw_tasks

log = logging.getLogger(__name__)


def refresh_log(project: Project, settings: TrafficSettings) -> None:
    """Deletes what is past `keep_days`."""
    if ((folder := TrafficLog.folder_of(project)) / LOG_FILE).exists():
        with TrafficLog(folder) as traffic:
            expire(traffic, settings)


def present_cut(project: Project, settings: TrafficSettings) -> tuple[TrafficCut, Survey]:
    """The log's cut, and what it holds. It makes no log where there is none."""
    if not ((folder := TrafficLog.folder_of(project)) / LOG_FILE).exists():
        return TrafficCut(), Survey("", 0, {}, 0, 0)
    with TrafficLog(folder) as traffic:
        cut = find_cut(traffic, settings)
        return cut, survey(traffic, cut)


def freeze(project: Project, plan: TasksPlan) -> None:
    """Writes the snapshot of the plan's cut, and draws the run's tasks from it."""
    assert plan.traffic
    with (
        TrafficLog(TrafficLog.folder_of(project)) as traffic,
        closing(read_episodes(traffic, plan.traffic.cut, {})) as episodes,
    ):
        write_snapshot(project.snapshot, episodes)
    drawn = draw_tasks(
        project,
        max_episodes=plan.traffic.max_episodes,
        val_tasks=plan.val_tasks,
        test_tasks=plan.test_tasks,
        slices=plan.slices,
    )
    write_json(project.traffic_summary, {"drawn": drawn})
    log.info("Episodes: %d rated and %d unrated to train on, %d val, %d test.", *drawn.values())


def frozen_tasks(project: Project, split: Split) -> list[Task]:
    """The tasks that were last drawn from traffic, for a command that runs outside the pipeline."""
    if not project.traffic_summary.exists():
        raise NotFound("no traffic has been frozen into tasks yet. Run `dvc repro tasks` first.")
    return list(TASKS.read(project.tasks(split)))
