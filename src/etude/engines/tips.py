"""Shows a model its tips, whatever the agent is. The agent never sees them."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from etude.chat.tips import situation
from etude.engines.model import Answer, Deferred, Model
from etude.schema.queries import Query


class TipAugmentedModel:
    def __init__(self, model: Model, retrieve: Callable[[str], list[str]]) -> None:
        self.name, self.weights_id = model.name, model.weights_id
        self._model, self._retrieve = model, retrieve

    def begin(self, query: Query, seed: int, on_progress: Callable[[], object] | None) -> Answer:
        if query.prompt is not None or query.tips is not None:
            return self._model.begin(query, seed, on_progress)

        async def with_tips() -> Answer:
            tips = await asyncio.to_thread(self._retrieve, situation(query.messages))
            return self._model.begin(replace(query, tips=tips), seed, on_progress)

        return Deferred(with_tips)

    async def close(self) -> None:
        await self._model.close()
