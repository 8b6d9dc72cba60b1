"""A run's splits, from its settings and what the project remembers of earlier ones."""

from dataclasses import replace

from etude.config.settings import DataSettings, Settings, TaskSettings
from etude.data.catalog import FirstSeenTasks, TaskCatalog
from etude.data.holdout import SplitHistory, Splits
from etude.data.splits import make_splits
from etude.history.folder import History
from etude.history.lookup import find_start
from etude.history.splits import add_batch, batches_of, read_split_history
from etude.schema.layout import CHAMPION, Project
from etude.schema.tables import TASKS, are_whole
from etude.schema.version import VERSION_FILE


def splits_of(project: Project, run: Settings) -> Splits:
    past, evaluate = split_history(project, run.task, run.data, start_path(run)), run.evaluate
    sizes = evaluate.val_tasks, evaluate.test_tasks
    return make_splits(run.task, run.data, *sizes, project.root, past, evaluate.slices)


def start_path(run: Settings) -> str | None:
    """`start`, if it is a path. What a champion was trained on is in the history already."""
    return None if run.start in ("base", CHAMPION) else run.start


def split_history(
    project: Project, task: TaskSettings, data: DataSettings, start: str | None
) -> SplitHistory:
    checkpoint = find_start(start, project) if start else None
    # `plan` says what is wrong with one that is no checkpoint.
    is_checkpoint = checkpoint and (checkpoint / VERSION_FILE).is_file()
    past = read_split_history(History.of(project), data, checkpoint if is_checkpoint else None)
    return past if past.batches else replace(past, batches=_last_runs_batch(project, task))


def catalog_last_run(project: Project, task: TaskSettings) -> None:
    """Adds the last run's tasks to a history of format 1, which may have only their ids."""
    if not batches_of(history := History.of(project)):
        for batch in _last_runs_batch(project, task):
            add_batch(history, batch)


def _last_runs_batch(project: Project, task: TaskSettings) -> list[FirstSeenTasks]:
    folder = project.tasks("train").parent
    if not (folder.is_dir() and are_whole(folder)):
        return []
    found = [member for file in sorted(folder.glob("*.parquet")) for member in TASKS.read(file)]
    has_all = all(member.fields.keys() >= task.reads.keys() for member in found)
    return [TaskCatalog(found, task.reads if has_all else ()).new] if found else []
