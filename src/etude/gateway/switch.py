"""A model whose weights can be replaced while it serves."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from etude.engines.model import Answer, Model
from etude.schema.queries import Query
from etude.utils.http import ApiError


class _Loaded:
    def __init__(self, opening: AbstractContextManager[Model]) -> None:
        self.resources = ExitStack()
        self.model = self.resources.enter_context(opening)
        self.answering = 0


class Switch:
    """A reply that has begun ends with the weights that began it."""

    def __init__(self) -> None:
        self.name = self.weights_id = ""
        self._loaded: _Loaded | None = None
        self._changed = threading.Condition()
        self._loop: asyncio.AbstractEventLoop | None = None

    def load(self, opening: AbstractContextManager[Model]) -> None:
        """The last model answers until this one is ready, and stays if this one fails."""
        self._replace(_Loaded(opening))

    def unload(self) -> None:
        self._replace(None)

    def _replace(self, new: _Loaded | None) -> None:
        with self._changed:
            old, self._loaded = self._loaded, new
            if new:
                self.name, self.weights_id = new.model.name, new.model.weights_id
            if not old:
                return
            self._changed.wait_for(lambda: not old.answering or not self._loop)
        with old.resources:
            if loop := self._loop:
                asyncio.run_coroutine_threadsafe(old.model.close(), loop).result()

    def begin(self, query: Query, seed: int, on_progress: Callable[[], object] | None) -> Answer:
        with self._changed:
            self._loop = asyncio.get_running_loop()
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
