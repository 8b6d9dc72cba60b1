"""`etude rollback`"""

from pathlib import Path

from etude.cli.champion import changing_champion
from etude.gate.promotion import champion_status, roll_back
from etude.schema.layout import Project


def run(project: Path) -> None:
    with changing_champion(Project(project)) as history:
        undone = roll_back(history)
        print(f"Rolled back {undone.version}. {champion_status(history)}", flush=True)
