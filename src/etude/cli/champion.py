"""`etude promote` and `etude rollback`: a change of champion that a person asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from etude.gate import promotion
from etude.gate.notifications import gate_settings
from etude.history.backup import merge_backup
from etude.history.events import promotable, was_rolled_back
from etude.history.folder import History
from etude.pipeline.executors.dvc.repo import check_history
from etude.production.watching import publish
from etude.schema.errors import NotFound
from etude.schema.layout import Project
from etude.tracking import mirror


def promote(project: Path) -> None:
    with _changing_champion(Project(project)) as history:
        check_history(Project(project))
        events = history.events()
        waiting = promotable(events)
        # After a failed `on_promote` this runs it again, which must not undo a rollback.
        if history.is_deployed or (waiting and not was_rolled_back(events, waiting.version)):
            promotion.promote(history)
        print(promotion.champion_status(history), flush=True)


def rollback(project: Path) -> None:
    with _changing_champion(Project(project)) as history:
        undone = promotion.roll_back(history)
        status = promotion.champion_status(history)
        if undone.kind == "rolled_back":
            print(f"Rolled back {undone.version}. {status}", flush=True)
        else:
            again = " Run this again to undo its promotion." * bool(history.champion)
            print(f"{undone.detail['reason']} {status}{again}", flush=True)


@contextmanager
def _changing_champion(project: Project) -> Iterator[History]:
    history = History.of(project)
    merge_backup(history, project.history_backup)
    if not history.events():
        raise NotFound(
            f"the gate has decided nothing in {project.root.resolve()}. Train first, or give "
            "--project."
        )
    gate_settings(project)  # so that a broken params.yaml is told of before anything changes
    mirror.follow_alias(project)
    yield history
    # So that the next run brings the backup up to date.
    history.invalidate_track()
    publish(project)
