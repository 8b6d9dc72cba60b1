"""`etude gc`"""

from etude.config.compose import compose
from etude.pipeline.claim import claimed
from etude.pipeline.gc import collect_garbage
from etude.schema.layout import Project

_DEFAULT_KEEP = 2


def run(keep: int | None, dry_run: bool) -> None:
    project = Project()
    settings = compose(project.root).settings
    with claimed(project, "etude gc"):
        collect_garbage(project, keep or settings.keep or _DEFAULT_KEEP, dry_run=dry_run)
