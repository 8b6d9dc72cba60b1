"""Child processes for an event loop."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from etude.utils.processes import kill_group, watched


@asynccontextmanager
async def child(*command: str, **options: Any) -> AsyncIterator[asyncio.subprocess.Process]:
    with watched(command) as (line, own):
        process = await asyncio.create_subprocess_exec(line[0], *line[1:], **own, **options)
        try:
            yield process
        finally:
            kill_group(process.pid)
            await process.wait()
