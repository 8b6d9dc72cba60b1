"""`etude tasks FILE`"""

import json
import signal
import sys
from pathlib import Path

from etude.config.compose import compose
from etude.config.settings import DataSettings, FieldKind
from etude.data.fields import to_task
from etude.data.sources import read_rows


def run(file: str) -> None:
    """The project's own `data.path` is shown with its field mapping and the agent's checks."""
    root = Path()
    data = DataSettings(path=file)
    required: dict[str, FieldKind] = {}
    if (root / "params.yaml").exists():
        settings = compose(root).settings
        if settings.data.path and _resolve(settings.data.path) == _resolve(file):
            data, required = settings.data, settings.task.reads
    tasks = [to_task(row, data.fields, required) for row in read_rows(data, root)]
    # End quietly when a reader such as `head` has had enough.
    previous = signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for task in tasks:
        # JSON is UTF-8, whatever the locale is.
        sys.stdout.buffer.write(json.dumps(task.fields, ensure_ascii=False).encode() + b"\n")
    sys.stdout.flush()
    signal.signal(signal.SIGPIPE, previous)


def _resolve(path: str) -> Path:
    return Path(path).expanduser().resolve()
