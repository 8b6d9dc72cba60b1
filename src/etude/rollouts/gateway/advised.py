"""Shows a model its tips, whatever the agent is. The agent never sees them."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from etude.adapt.tips import situation
from etude.rollouts.gateway.model import Answer
from etude.rollouts.gateway.token_model import TokenModel
from etude.schema.queries import Query, Reply, Speech


class AdvisedModel:
    def __init__(self, model: TokenModel, retrieve: Callable[[str], list[str]]) -> None:
        self.name, self.weights_id = model.name, model.weights_id
        self._model, self._retrieve = model, retrieve

    def begin(self, query: Query, seed: int, on_progress: Callable[[], object] | None) -> Answer:
        if query.prompt is not None or query.tips is not None:
            return self._model.begin(query, seed, on_progress)
        return _Advised(
            lambda: self._retrieve(situation(query.messages)),
            lambda tips: self._model.begin(replace(query, tips=tips), seed, on_progress),
        )

    async def close(self) -> None:
        await self._model.close()


class _Advised:
    """It begins once the tips are found, which must not hold up the gateway's loop."""

    def __init__(self, find: Callable[[], list[str]], begin: Callable[[list[str]], Answer]) -> None:
        self._answer: Answer | None = None

        async def reply() -> Reply:
            self._answer = begin(await asyncio.to_thread(find))
            return await self._answer.reply

        self.reply: asyncio.Future[Reply] = asyncio.ensure_future(reply())

    def so_far(self) -> Speech:
        return self._answer.so_far() if self._answer else Speech()

    def break_off(self) -> Reply | None:
        self.reply.cancel()
        return self._answer.break_off() if self._answer else None
