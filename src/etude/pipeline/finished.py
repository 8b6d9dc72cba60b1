"""Finds a run's versions for the commands that read them afterwards."""

from pathlib import Path

from etude.history.backup import catch_up
from etude.history.card import Held
from etude.history.events import to_hand_over
from etude.history.folder import History
from etude.pipeline.start import champion_of
from etude.schema.errors import NotFound
from etude.schema.files import read_json
from etude.schema.layout import CHAMPION, METRICS_FILE, START, Project
from etude.schema.version import VERSION_FILE, Version


def open_project(folder: Path) -> Project:
    """The paths in a `tune` folder's settings start where `tune` was called, not in it."""
    project = Project(folder) if (folder / "params.yaml").exists() else Project(Path(), folder)
    if not (project.plans.is_dir() or History.of(project).folder.is_dir()):
        raise NotFound(f"{folder.resolve()} has no run. Train first, or give --project.")
    return project


def version_to_ship(project: Project) -> Held | None:
    """The champion; or while there is none, a version that passed the gate."""
    catch_up(history := History.of(project), project.history_backup)
    version_id = to_hand_over(history.events())
    return history.held(version_id) if version_id else None


def default_version(project: Project) -> str:
    """What a command takes when it is given no --version."""
    if (held := version_to_ship(project)) is None:
        raise NotFound(none_to_ship(project, "`--version {}`"))
    return CHAMPION if History.of(project).champion else held.card.id


def none_to_ship(project: Project, naming: str) -> str:
    """`naming` is how a version is named, with {} in its place."""
    report, events = project.report / METRICS_FILE, History.of(project).events()
    best = read_json(report)["best"] if report.exists() else START
    was_undone = any(event.kind == "rolled_back" for event in events)
    why = "what passed the gate was rolled back" if was_undone else "no version has passed the gate"
    return (
        f"there is no champion, and {why}. To take one that is not proven better, name it, as in "
        f"{naming.format(best)}."
    )


def find_champion(project: Project) -> Held:
    """In a new clone too, where only the history's backup has it."""
    catch_up(History.of(project), project.history_backup)
    return champion_of(project)


def find_held(project: Project, name: str) -> Held | None:
    """The history's copy, if the name is `champion` or the id of a version that passed."""
    if name == CHAMPION:
        return find_champion(project)
    history = History.of(project)
    return history.held(name) if name.isalnum() and history.holds(name) else None


def name_in_run(project: Project, held: Held) -> str | None:
    """None once a later run has replaced the version that it is a copy of."""
    for name in (held.card.name, *project.versions()):
        checkpoint = project.checkpoint(name)
        if (checkpoint / VERSION_FILE).exists() and Version.read(checkpoint).id == held.card.id:
            return name
    return None
