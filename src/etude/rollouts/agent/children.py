"""Child processes that end, with all that they started, when this process is done or dies."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

# The pipe's other end closes however its owner dies, and the watcher then kills its own group.
_WATCHED = '(read _; kill -KILL 0) <"/dev/fd/$0" >/dev/null 2>&1 & exec "$@"'


@asynccontextmanager
async def child(*command: str, **options: Any) -> AsyncIterator[asyncio.subprocess.Process]:
    watched, lifeline = os.pipe()
    try:
        process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _WATCHED, str(watched), *command),
            pass_fds=[watched],
            start_new_session=True,
            **options,
        )
        try:
            yield process
        finally:
            # The watcher keeps the group's id from passing to a stranger.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    finally:
        os.close(watched)
        os.close(lifeline)


def how_it_ended(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
