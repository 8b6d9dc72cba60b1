"""Runs queries read-only and within limits, in reused processes."""

import asyncio
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from etude.agents.sql import worker
from etude.config.section import Count, Section
from etude.schema.errors import Killed, Malformed

Value = int | float | str | bytes | None


class Limits(Section):
    max_seconds: Annotated[float, Field(gt=0, le=86_400)] = 5
    max_rows: Count = 100_000
    max_result_mb: Count = 32
    max_memory_mb: Annotated[int, Field(ge=8)] = 256


@dataclass(frozen=True)
class Result:
    columns: list[str] = field(default_factory=list)
    rows: list[tuple[Value, ...]] = field(default_factory=list)
    reads: frozenset[tuple[str, str]] = frozenset()  # (table, column), and (table, "") for each
    error: str | None = None  # the query's own fault


class Sandbox:
    """Each of its threads starts a process when it first needs one, and waits on it."""

    def __init__(self, workers: int) -> None:
        self._threads = ThreadPoolExecutor(workers, "sql")
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    async def run(
        self, database: Path, query: str, limits: Limits, *, is_trusted: bool = False
    ) -> Result:
        """Raises for whatever is not the query's fault. Only a trusted one may use pragmas."""
        loop = asyncio.get_running_loop()
        arguments = database, query, limits, is_trusted
        return await loop.run_in_executor(self._threads, self._run, *arguments)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes.values()):
            process.kill()
        self._threads.shutdown()
        while self._processes:
            _end(self._processes.popitem()[1])

    def _run(self, database: Path, query: str, limits: Limits, is_trusted: bool) -> Result:
        process = self._own_process()
        try:
            fields = _ask(process, (database.as_uri(), query, limits.model_dump(), is_trusted))
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            if (status := _end(process)) != -worker.OUT_OF_TIME:
                raise Killed(f"the process that runs SQL ended with {status}.") from None
            return Result(error=f"the query takes more than {limits.max_seconds:g} seconds")
        if "fault" in fields:
            raise Malformed(f"{database} cannot be read: {fields['fault']}. Replace it.")
        return Result(**fields)

    def _own_process(self) -> subprocess.Popen[bytes]:
        thread = threading.get_ident()
        if process := self._processes.get(thread):
            if process.poll() is None:
                return process
            _end(process)
        self._processes[thread] = subprocess.Popen(
            [sys.executable, "-I", "-S", worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        return self._processes[thread]


def _ask(process: subprocess.Popen[bytes], request: object) -> Any:
    assert process.stdin and process.stdout
    pickle.dump(request, process.stdin)
    process.stdin.flush()
    return pickle.load(process.stdout)


def _end(process: subprocess.Popen[bytes]) -> int:
    # Leaving the block closes its pipes, on which it exits.
    with suppress(BrokenPipeError), process:
        pass
    return process.wait()
