import json

import pytest

from etude.config.settings import TrafficSettings
from etude.importing.importer import import_files
from etude.schema.layout import Project
from etude.traffic.log import TrafficLog


class Site:
    """A project, and files to import into it."""

    def __init__(self, root):
        self.root, self._files = root, 0

    def file(self, *rows, suffix=".jsonl"):
        self._files += 1
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (path := self.root / f"file{self._files}{suffix}").write_text("\n".join(lines) + "\n")
        return path

    def table(self, *lines):
        return self.file(*lines, suffix=".csv")

    def take(self, *paths, score=None, scale=None, **settings):
        return import_files(paths, Project(self.root), TrafficSettings(**settings), score, scale)

    def log(self):
        return TrafficLog(TrafficLog.folder_of(Project(self.root)))

    @property
    def calls(self):
        with self.log() as log:
            return list(log.calls())

    @property
    def feedback(self):
        with self.log() as log:
            return list(log.feedback())

    @property
    def scores(self):
        """The last score of each reply or session."""
        in_order = sorted(self.feedback, key=lambda given: given.at)
        return {f.receipt or f.session: f.score for f in in_order if f.score is not None}

    def stored_bytes(self):
        return b"".join(path.read_bytes() for path in (self.root / "traffic").iterdir())


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)
