"""Finds a run's versions for the commands that read them afterwards."""

from pathlib import Path

from etude.history.backup import catch_up
from etude.history.card import Held
from etude.history.folder import History
from etude.pipeline.start import champion_of
from etude.schema.errors import InputError
from etude.schema.files import read_json
from etude.schema.layout import METRICS_FILE, Project
from etude.schema.version import VERSION_FILE, Version


def open_project(folder: Path) -> Project:
    """The paths in a `tune` folder's settings start where `tune` was called, not in it."""
    project = Project(folder) if (folder / "params.yaml").exists() else Project(Path(), folder)
    if not (project.plans.is_dir() or History.of(project).folder.is_dir()):
        raise InputError(f"{folder.resolve()} has no run. Train first, or give --project.")
    return project


def best_version(project: Project) -> str:
    if not (report := project.report / METRICS_FILE).exists():
        raise InputError("the run has not chosen its best version yet. Give --version.")
    return str(read_json(report)["best"])


def find_champion(project: Project) -> Held:
    """In a new clone too, where only the history's backup has it."""
    catch_up(History.of(project), project.history_backup)
    return champion_of(project)


def name_in_run(project: Project, held: Held) -> str | None:
    """None once a later run has replaced the version that it is a copy of."""
    for name in (held.card.name, *project.versions()):
        checkpoint = project.checkpoint(name)
        if (checkpoint / VERSION_FILE).exists() and Version.read(checkpoint).id == held.card.id:
            return name
    return None
