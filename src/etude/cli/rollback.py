"""`etude rollback`"""

from pathlib import Path

from etude.pipeline.by_hand import changing_champion
from etude.pipeline.promotion import roll_back, standing
from etude.schema.layout import Project


def run(project: Path) -> None:
    with changing_champion(Project(project)) as history:
        undone = roll_back(history)
        name = f"{undone.detail['candidate']} ({undone.version})"
        print(f"Rolled back {name}. {standing(history)}", flush=True)
