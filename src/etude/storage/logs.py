"""Keeps what the stages say, for `paths.persist_root`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import RotatingFileHandler

from etude.config.secrets import concealed
from etude.schema.errors import EtudeError
from etude.schema.layout import Project

_LIMIT_BYTES = 2**24


class _LogFile(RotatingFileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return concealed(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk the line is lost here, and still reaches the terminal."""


@contextmanager
def logged(project: Project, stage: str) -> Iterator[None]:
    """A failure is the run's end too, so it sends the log."""
    project.logs.mkdir(parents=True, exist_ok=True)
    file = _LogFile(project.logs / "stages.log", "a", _LIMIT_BYTES, 1, "utf-8")
    file.setFormatter(logging.Formatter(f"%(asctime)s {stage}: %(message)s"))
    logging.getLogger("etude").addHandler(file)
    try:
        yield
    except Exception as error:
        from etude.storage.results import persist

        file.handle(logging.makeLogRecord({"msg": f"{type(error).__name__}: {error}"}))
        # After a bad edit, the plan is another run's.
        if stage not in ("plan", "track"):
            with suppress(EtudeError, OSError):
                persist(project, is_finished=False)
        raise
    finally:
        logging.getLogger("etude").removeHandler(file)
        with suppress(OSError):
            file.close()
