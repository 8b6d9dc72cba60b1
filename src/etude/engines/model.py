"""What the gateway asks of a model, whether it runs here or behind an endpoint."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from etude.schema.queries import AssistantMessage, Query, Reply


class Answer(Protocol):
    """A reply in the making."""

    @property
    def reply(self) -> asyncio.Future[Reply]:
        """Fails with an ApiError."""

    def so_far(self) -> AssistantMessage:
        """The start of what the reply will say."""

    def break_off(self) -> Reply | None:
        """Stops the work, and gives the reply as far as it came, if there is any of it."""


class Model(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def weights_id(self) -> str: ...

    def begin(self, query: Query, seed: int, on_progress: Callable[[], object] | None) -> Answer:
        """Raises ApiError if it cannot be asked this. `on_progress` is called from any thread."""

    async def close(self) -> None:
        """Frees what is bound to the gateway's event loop."""


class Ready:
    """An answer that is known at once."""

    def __init__(self, reply: Reply) -> None:
        self.reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self.reply.set_result(reply)

    def so_far(self) -> AssistantMessage:
        return AssistantMessage()

    def break_off(self) -> None:
        pass


class Deferred:
    """An answer that can begin only after a wait, which must not hold up the gateway's loop."""

    def __init__(self, begin: Callable[[], Awaitable[Answer]]) -> None:
        self._answer: Answer | None = None

        async def reply() -> Reply:
            self._answer = await begin()
            return await self._answer.reply

        self.reply: asyncio.Future[Reply] = asyncio.ensure_future(reply())

    def so_far(self) -> AssistantMessage:
        return self._answer.so_far() if self._answer else AssistantMessage()

    def break_off(self) -> Reply | None:
        self.reply.cancel()
        return self._answer.break_off() if self._answer else None
