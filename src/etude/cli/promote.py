"""`etude promote`"""

from pathlib import Path

from etude.history.events import promotable
from etude.pipeline.gate.by_hand import changing_champion
from etude.pipeline.gate.promotion import promote, standing
from etude.schema.layout import Project


def run(project: Path) -> None:
    with changing_champion(Project(project)) as history:
        # After a failed `on_promote`, all that is left to do may be to run it again.
        if history.is_deployed or promotable(history.events()):
            promote(history)
        print(standing(history), flush=True)
