"""`etude promote`"""

from pathlib import Path

from etude.cli.champion import changing_champion
from etude.gate.promotion import champion_status, promote
from etude.history.events import promotable, was_rolled_back
from etude.pipeline.executors.dvc.repo import check_history
from etude.schema.layout import Project


def run(project: Path) -> None:
    with changing_champion(Project(project)) as history:
        check_history(Project(project))
        events = history.events()
        waiting = promotable(events)
        # After a failed `on_promote` this runs it again, which must not undo a rollback.
        if history.is_deployed or (waiting and not was_rolled_back(events, waiting.version)):
            promote(history)
        print(champion_status(history), flush=True)
