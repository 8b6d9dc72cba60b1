"""`etude compare`"""

from pathlib import Path

from etude.cli import pager
from etude.pipeline.compare.answers import answers
from etude.pipeline.compare.sheet import sheets
from etude.pipeline.finished import open_project


def run(first: str, second: str, tasks: int, seed: int, project: Path) -> None:
    names = [first, second]
    found = answers(open_project(project), names, tasks, seed)
    pager.show(sheets(found, names, pager.screen().columns))
