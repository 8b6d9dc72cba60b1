"""`etude run`: `dvc repro`, with overrides and a number of versions."""

from etude.pipeline.executors.dvc.overrides import read_overrides
from etude.pipeline.executors.dvc.run import driven_run
from etude.schema.layout import Project


def run(overrides: list[str], versions: int | None, save: bool) -> None:
    values = read_overrides(overrides)
    with driven_run(Project(), "etude run") as driven:
        driven.set_params(values, versions, save=save)
        driven.reproduce()
        if pushes := driven.settings and driven.settings.paths.root:
            driven.push()
        if driven.tidy() and pushes:
            driven.push()
