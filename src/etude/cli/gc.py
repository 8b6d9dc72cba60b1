"""`etude gc`: frees old optimizer states and caches."""

from etude.config.compose import compose
from etude.pipeline.executors.dvc.cache import collect_garbage
from etude.pipeline.lock import project_lock
from etude.schema.layout import Project

_DEFAULT_KEEP = 2


def run(keep: int | None, dry_run: bool) -> None:
    project = Project()
    settings = compose(project.root).settings
    with project_lock(project, "etude gc"):
        collect_garbage(project, keep or settings.keep or _DEFAULT_KEEP, dry_run)
