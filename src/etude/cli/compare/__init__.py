"""`etude compare`: shows two versions' answers to validation tasks, side by side."""

from pathlib import Path

from etude.cli import output
from etude.cli.compare.answers import answers
from etude.cli.compare.sheet import sheets
from etude.history.lookup import open_project


def run(first: str, second: str, tasks: int, seed: int, project: Path) -> None:
    names = [first, second]
    found = answers(open_project(project), names, tasks, seed)
    output.show(sheets(found, names, output.screen().columns))
