"""`etude run`: `dvc repro`, with overrides and a number of versions."""

from etude.config.overrides import read_overrides
from etude.pipeline.executors.dvc.executor import open_executor
from etude.schema.layout import Project


def run(overrides: list[str], versions: int | None, save: bool) -> None:
    values = read_overrides(overrides)
    with open_executor(Project(), "etude run") as executor:
        executor.set_params(values, versions, save=save)
        executor.run()
        executor.finish(push=bool(executor.settings and executor.settings.paths.root))
