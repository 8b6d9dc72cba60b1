"""Shows a model its tips, whatever the agent is. The agent never sees them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace

from etude.chat.tips import situation
from etude.engines.model import DeferredReply, ModelWrapper, OnProgress, PendingReply
from etude.schema.queries import Query


@dataclass(frozen=True)
class TipAugmentedModel(ModelWrapper):
    """A model whose chat queries get the tips that `retrieve` finds for their situation."""

    retrieve: Callable[[str], list[str]]

    def begin(self, query: Query, seed: int, on_progress: OnProgress) -> PendingReply:
        if query.prompt is not None or query.tips is not None:
            return self.model.begin(query, seed, on_progress)

        async def with_tips() -> PendingReply:
            tips = await asyncio.to_thread(self.retrieve, situation(query.messages))
            return self.model.begin(replace(query, tips=tips), seed, on_progress)

        return DeferredReply(with_tips)
