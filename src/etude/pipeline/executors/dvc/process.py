"""The parent's side of the worker process that runs DVC."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from etude.schema.errors import EtudeError, Killed, ProcessFailed
from etude.schema.files import atomic
from etude.schema.layout import Project
from etude.utils.workers import Worker, WorkerDied

_GRACE_SECONDS = 5

OnLine = Callable[[str], object] | None


class DvcClient:
    """A client of the DVC worker, whose output goes to `on_line`, or else to this process's own."""

    def __init__(
        self, project: Project, driver: str, variables: Mapping[str, str], on_line: OnLine
    ) -> None:
        self._start = partial(_DvcWorker, project, driver, variables, on_line)
        self._worker: Worker | None = None

    def ask(self, request: str, *arguments: str) -> Any:
        """Calls a method of the worker's. After a failure, the next call starts afresh."""
        self._worker = self._worker or self._start()
        try:
            return self._worker.call(request, *arguments)
        except WorkerDied as death:
            self.close()
            raise (Killed if death.status < 0 else ProcessFailed)(f"DVC {death}.") from None
        except EtudeError:
            self.close()
            raise

    def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.close()


class _DvcWorker(Worker):
    def __init__(
        self, project: Project, driver: str, variables: Mapping[str, str], on_line: OnLine
    ) -> None:
        super().__init__(
            *("-P", "-m", "etude.pipeline.executors.dvc.worker", driver),
            cwd=project.root,
            env=environment_for_stages(project) | dict(variables),
            stdout=subprocess.PIPE if on_line else None,
            stderr=subprocess.STDOUT if on_line else None,
        )
        self._on_line, self._unfinished_line = on_line, b""

    def receive(self) -> Any:
        if self.process.stdout and self._on_line:
            output = self.process.stdout.fileno()
            # Output first: what was written before the reply belongs to this request.
            while output in wait([output, self.connection]) and (chunk := os.read(output, 1 << 16)):
                *lines, self._unfinished_line = (self._unfinished_line + chunk).split(b"\n")
                for line in lines:
                    if text := line.decode(errors="replace").rstrip().rpartition("\r")[2]:
                        self._on_line(text)
        return super().receive()

    def wind_down(self) -> None:
        """Gives a stage that still runs Ctrl-C, and a moment to end by itself."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGINT)
            self.wait(_GRACE_SECONDS)


def environment_for_stages(project: Project) -> dict[str, str]:
    path = os.pathsep.join([str(_python_folder(project)), *os.get_exec_path()])
    return {**os.environ, "PATH": path, "DVC_NO_ANALYTICS": "1", "PYTHONUNBUFFERED": "1"}


def _python_folder(project: Project) -> Path:
    """Gives a folder whose `python` is this one, since no environment need be activated."""
    folder = Path(sys.executable).parent
    if (folder / "python").resolve() == Path(sys.executable).resolve():
        return folder
    with atomic(shim := project.work.resolve() / "bin" / "python") as draft:
        draft.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        draft.chmod(0o755)
    return shim.parent
