"""The process that runs queries. It imports only the standard library, so it starts at once.

A thread would not do: SQLite cannot be interrupted inside a function, and its memory limit holds
for a whole process.
"""

import importlib
import signal
import sqlite3
import sys
from contextlib import closing
from typing import Any

OUT_OF_TIME = signal.SIGPROF
_MB = 2**20
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
# The first two load code, and the others would let luck decide a reward.
_BARRED_FUNCTIONS = ("load_extension", "fts3_tokenizer", "random", "randomblob")
_FAULTS_OF_THE_FILE = (
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOTADB,
)
_ONLY_SELECT = "only a SELECT statement that reads the tables is allowed"


class _ReadOnlyAuthorizer:
    """Allows only reading, and notes what is read."""

    def __init__(self) -> None:
        self.reads: set[tuple[str, str]] = set()
        self.has_refused = False

    def __call__(self, action: int, first: str | None, second: str | None, *_: object) -> int:
        table, name = (first or "").lower(), (second or "").lower()
        if action == sqlite3.SQLITE_READ:
            self.reads |= {(table, ""), (table, name)}
        is_function = action == sqlite3.SQLITE_FUNCTION
        if action in _READING or (is_function and name not in _BARRED_FUNCTIONS):
            return sqlite3.SQLITE_OK
        self.has_refused |= not is_function
        return sqlite3.SQLITE_DENY


def run(uri: str, query: str, limits: dict[str, Any], is_trusted: bool) -> dict[str, Any]:
    """Gives the fields of a result. It raises if the file is at fault, and not the query."""
    guard = _ReadOnlyAuthorizer()
    # The timer kills this process. It counts CPU time, so a busy machine costs no reward.
    signal.setitimer(signal.ITIMER_PROF, limits["max_seconds"])
    try:
        with closing(_connect(uri, limits["max_memory_mb"])) as connection:
            connection.set_authorizer(None if is_trusted else guard)
            return _fetch(connection.execute(query), limits) | {"reads": frozenset(guard.reads)}
    except MemoryError:
        return {"error": f"the query needs more than {limits['max_memory_mb']} MB of memory"}
    except (sqlite3.Error, ValueError) as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _FAULTS_OF_THE_FILE:
            raise
        return {"error": _ONLY_SELECT if guard.has_refused else str(error)}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _connect(uri: str, memory_mb: int) -> sqlite3.Connection:
    # `immutable` also keeps SQLite from making lock and journal files beside the database.
    connection = sqlite3.connect(f"{uri}?mode=ro&immutable=1", uri=True, isolation_level=None)
    connection.text_factory = lambda text: text.decode(errors="surrogateescape")
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    connection.execute(f"PRAGMA hard_heap_limit = {memory_mb * _MB}")
    # Or a large sort would escape that limit, and fill the disk.
    connection.execute("PRAGMA temp_store = MEMORY")
    connection.execute("PRAGMA query_only = ON")
    return connection


def _fetch(cursor: sqlite3.Cursor, limits: dict[str, Any]) -> dict[str, Any]:
    if cursor.description is None:
        return {"error": _ONLY_SELECT}
    rows, size = [], 0
    for row in cursor:
        rows.append(row)
        size += sys.getsizeof(row) + sum(map(sys.getsizeof, row))
        if len(rows) > limits["max_rows"]:
            return {"error": f"the result has more than {limits['max_rows']} rows"}
        if size > limits["max_result_mb"] * _MB:
            return {"error": f"the result is larger than {limits['max_result_mb']} MB"}
    return {"columns": [column[0] for column in cursor.description], "rows": rows}


if __name__ == "__main__":
    signal.signal(OUT_OF_TIME, signal.SIG_DFL)
    # Its argument is the folder of worker_loop.py, since `import etude` would take long.
    sys.path.append(sys.argv[1])
    importlib.import_module("worker_loop").serve(sys.modules[__name__], lambda error: error)
