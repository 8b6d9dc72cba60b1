"""A model whose weights are replaced while it serves, between rounds or at a promotion."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field

from etude.engines.model import DeferredReply, Model, OnProgress, PendingReply
from etude.schema.queries import Query
from etude.utils.http import ApiError


@dataclass
class _Loaded:
    model: Model
    resources: ExitStack = field(default_factory=ExitStack)
    answering: int = 0


class SwappableModel:
    """A model that can be swapped for another. A reply ends with the weights that began it."""

    def __init__(self, model: Model | None = None) -> None:
        self.name = self.weights_id = ""
        self._loaded: _Loaded | None = None
        self._changed = threading.Condition()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._handover: Future[None] | None = None
        if model:
            self._swap(_Loaded(model))

    def hand_over(self, load: Callable[[], Model]) -> None:
        """Swaps with room for one model: running replies end first, and new calls wait."""
        self._handover = handover = Future[None]()
        # So that a client who leaves cannot cancel it for the others.
        handover.set_running_or_notify_cancel()
        self._drain(self._loaded)
        # If this fails the calls go on waiting, since half-loaded weights must answer nobody.
        self._swap(_Loaded(load()))
        self._handover = None
        handover.set_result(None)

    def load(self, opening: AbstractContextManager[Model]) -> None:
        """Swaps with room for two: the last model answers meanwhile, and stays if this fails."""
        resources = ExitStack()
        self._retire(self._swap(_Loaded(resources.enter_context(opening), resources)))

    def unload(self) -> None:
        self._retire(self._swap(None))

    def begin(self, query: Query, seed: int, on_progress: OnProgress) -> PendingReply:
        with self._changed:
            self._loop = asyncio.get_running_loop()
            if handover := self._handover:

                async def later() -> PendingReply:
                    await asyncio.wrap_future(handover)
                    return self.begin(query, seed, on_progress)

                return DeferredReply(later)
            if (loaded := self._loaded) is None:
                raise ApiError(503, "model_unavailable", "No version is loaded at the moment.")
            answer = loaded.model.begin(query, seed, on_progress)
            loaded.answering += 1

        def ended(_: object) -> None:
            with self._changed:
                loaded.answering -= 1
                self._changed.notify_all()

        answer.reply.add_done_callback(ended)
        return answer

    async def close(self) -> None:
        with self._changed:
            self._loop, loaded = None, self._loaded
            self._changed.notify_all()
        if loaded:
            await loaded.model.close()

    def _swap(self, new: _Loaded | None) -> _Loaded | None:
        with self._changed:
            old, self._loaded = self._loaded, new
            if new:
                self.name, self.weights_id = new.model.name, new.model.weights_id
        return old

    def _drain(self, loaded: _Loaded | None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (loaded and loaded.answering and self._loop))

    def _retire(self, old: _Loaded | None) -> None:
        self._drain(old)
        if old:
            with old.resources:
                if loop := self._loop:
                    asyncio.run_coroutine_threadsafe(old.model.close(), loop).result()
