"""What the gateway asks of a model, whether it runs here or behind an endpoint."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from etude.schema.messages import AssistantMessage
from etude.schema.queries import Query, Reply

# Told, from any thread, that a reply has grown.
OnProgress = Callable[[], object] | None


class PendingReply(Protocol):
    """A reply in the making."""

    reply: asyncio.Future[Reply]  # the finished reply, or an ApiError

    def so_far(self) -> AssistantMessage:
        """The start of what the reply will say."""

    def break_off(self) -> Reply | None:
        """Stops the work, and gives the reply as far as it came, if there is any of it."""


class Model(Protocol):
    """Whatever answers the gateway's queries."""

    @property
    def name(self) -> str: ...

    @property
    def weights_id(self) -> str: ...

    def begin(self, query: Query, seed: int, on_progress: OnProgress) -> PendingReply:
        """Starts a reply, or raises ApiError if the model cannot be asked this."""

    async def close(self) -> None:
        """Frees what is bound to the gateway's event loop."""


@dataclass(frozen=True)
class ModelWrapper:
    """The base of a model that passes its queries on to another."""

    model: Model

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def weights_id(self) -> str:
        return self.model.weights_id

    async def close(self) -> None:
        await self.model.close()


class ReadyReply:
    """A reply that is known at once."""

    def __init__(self, reply: Reply) -> None:
        self.reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self.reply.set_result(reply)

    def so_far(self) -> AssistantMessage:
        return AssistantMessage()

    def break_off(self) -> None:
        pass


class DeferredReply:
    """A reply that can begin only after a wait, which must not hold up the gateway's loop."""

    def __init__(self, begin: Callable[[], Awaitable[PendingReply | Reply]]) -> None:
        self._answer: PendingReply | None = None

        async def reply() -> Reply:
            if isinstance(begun := await begin(), Reply):
                return begun
            self._answer = begun
            return await begun.reply

        self.reply: asyncio.Future[Reply] = asyncio.ensure_future(reply())

    def so_far(self) -> AssistantMessage:
        return self._answer.so_far() if self._answer else AssistantMessage()

    def break_off(self) -> Reply | None:
        self.reply.cancel()
        return self._answer.break_off() if self._answer else None
