"""`etude rollback`"""

from pathlib import Path

from etude.cli.champion import changing_champion
from etude.gate.promotion import roll_back, standing
from etude.schema.layout import Project


def run(project: Path) -> None:
    with changing_champion(Project(project)) as history:
        undone = roll_back(history)
        print(f"Rolled back {undone.version}. {standing(history)}", flush=True)
