"""Runs queries read-only and within limits, in reused processes."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field

from etude.agents.sql import worker
from etude.config.section import Count, Section
from etude.schema.errors import Killed, Malformed
from etude.utils import worker_loop
from etude.utils.workers import Worker, WorkerDied, WorkerPool

Value = int | float | str | bytes | None

_UTILS = str(Path(worker_loop.__file__).parent)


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
    """A pool of isolated processes that run queries, at most `workers` at once."""

    def __init__(self, workers: int) -> None:
        self._threads = ThreadPoolExecutor(workers, "sql")
        self._pool = WorkerPool(lambda: Worker("-I", "-S", worker.__file__, _UTILS))

    async def run(
        self, database: Path, query: str, limits: Limits, *, is_trusted: bool = False
    ) -> Result:
        """Runs a query, and raises for what is not its fault. A trusted one may use pragmas."""
        loop = asyncio.get_running_loop()
        arguments = database, query, limits, is_trusted
        return await loop.run_in_executor(self._threads, self._run, *arguments)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.close()
        self._threads.shutdown()
        self._pool.close()  # any that a thread was just starting

    def _run(self, database: Path, query: str, limits: Limits, is_trusted: bool) -> Result:
        arguments = database.as_uri(), query, limits.model_dump(), is_trusted
        try:
            with self._pool.lease() as process:
                return Result(**process.call("run", *arguments))
        except WorkerDied as death:
            if death.status != -worker.OUT_OF_TIME:
                raise Killed(f"the process that runs SQL {death}.") from None
            return Result(error=f"the query takes more than {limits.max_seconds:g} seconds")
        except sqlite3.Error as error:
            raise Malformed(f"{database} cannot be read: {error}. Replace it.") from None
