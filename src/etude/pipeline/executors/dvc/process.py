"""Runs DVC in a process of its own, which cannot outlast this one."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from etude.schema.errors import EtudeError, Killed, ProcessFailed
from etude.schema.files import atomic
from etude.schema.layout import Project
from etude.utils.processes import child_process, how_it_ended

_GRACE_SECONDS = 5


class Dvc:
    """Its output goes to `on_line`, or with none to this process's own."""

    def __init__(
        self,
        project: Project,
        driver: str,
        variables: Mapping[str, str],
        on_line: Callable[[str], object] | None,
    ) -> None:
        self._project, self._driver = project, driver
        self._variables, self._on_line = variables, on_line
        self._stack = ExitStack()
        self._worker: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._unfinished_line = b""

    def ask(self, request: str, *arguments: str) -> Any:
        """Calls a method of dvc_worker's. After a failure, the next call starts afresh."""
        process, connection = self._worker = self._worker or self._start()
        try:
            connection.send((request, arguments))
            self._relay_until_answered(process, connection)
            answer = connection.recv()
        except (EOFError, ConnectionResetError, BrokenPipeError):
            self.close()
            kind = Killed if process.returncode < 0 else ProcessFailed
            raise kind(f"DVC {how_it_ended(process.returncode)}.") from None
        if isinstance(answer, EtudeError):
            self.close()
            raise answer
        return answer

    def close(self) -> None:
        """A stage that still runs gets Ctrl-C, and a moment to end by itself."""
        with self._stack:
            if self._worker:
                (process, connection), self._worker = self._worker, None
                connection.close()
                with suppress(subprocess.TimeoutExpired, ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGINT)
                    process.wait(_GRACE_SECONDS)

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} if self._on_line else {}
        ours, theirs = Pipe()
        with theirs:
            started = child_process(
                [sys.executable, "-P", "-m", "etude.pipeline.executors.dvc.worker", self._driver],
                cwd=self._project.root,
                env=environment_for_stages(self._project) | dict(self._variables),
                stdin=theirs.fileno(),
                **output,
            )
            return self._stack.enter_context(started), ours

    def _relay_until_answered(self, process: subprocess.Popen[bytes], answers: Connection) -> None:
        if not (process.stdout and self._on_line):
            return
        output = process.stdout.fileno()
        # Output first: what was written before the answer belongs to this request.
        while output in wait([output, answers]) and (chunk := os.read(output, 1 << 16)):
            *lines, self._unfinished_line = (self._unfinished_line + chunk).split(b"\n")
            for line in lines:
                if text := line.decode(errors="replace").rstrip().rpartition("\r")[2]:
                    self._on_line(text)


def environment_for_stages(project: Project) -> dict[str, str]:
    path = os.pathsep.join([str(_python_folder(project)), *os.get_exec_path()])
    return {**os.environ, "PATH": path, "DVC_NO_ANALYTICS": "1", "PYTHONUNBUFFERED": "1"}


def _python_folder(project: Project) -> Path:
    """Where the stages' `python` is this one, though no environment is activated."""
    folder = Path(sys.executable).parent
    if (folder / "python").resolve() == Path(sys.executable).resolve():
        return folder
    with atomic(shim := project.work.resolve() / "bin" / "python") as partial:
        partial.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        partial.chmod(0o755)
    return shim.parent
