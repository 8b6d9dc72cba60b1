"""`etude tasks`: prints tasks as the pipeline reads them."""

import logging
from pathlib import Path

from etude.cli.output import print_lines
from etude.config.compose import compose
from etude.config.settings import DataSettings, FieldKind
from etude.data.catalog import TaskCatalog
from etude.data.dataset import read_rows
from etude.data.fields import to_task
from etude.data.splits import duplicates, repeats
from etude.schema.text import printable_json

log = logging.getLogger(__name__)


def run(file: str) -> None:
    """Prints a file's tasks. The project's own `data.path` gets its field mapping and checks."""
    root = Path()
    data = DataSettings(path=file)
    required: dict[str, FieldKind] = {}
    if (root / "params.yaml").exists():
        settings = compose(root).settings
        if settings.data.path and _resolve(settings.data.path) == _resolve(file):
            data, required = settings.data, settings.task.reads
    rows = read_rows(data, root)
    tasks = [to_task(row, data.fields, required) for row in rows]
    print_lines(printable_json(task.fields) for task in tasks)
    found = {"the": rows}, {"the": tasks}
    for sentence in (*duplicates(*found), *repeats(*found, TaskCatalog(tasks, required))):
        log.warning("Warning: %s", sentence)


def _resolve(path: str) -> Path:
    return Path(path).expanduser().resolve()
