"""A model that takes new weights between replies, with room for only one set at a time."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future

from etude.engines.model import Answer, Deferred, Model
from etude.schema.queries import Query


class Relay:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._quiet = threading.Condition()
        self._answering = 0
        self._handover: Future[None] | None = None

    @property
    def name(self) -> str:
        return self._model.name

    @property
    def weights_id(self) -> str:
        return self._model.weights_id

    def hand_over(self, load: Callable[[], Model]) -> None:
        """Replies that have begun end first, and new calls wait for what `load` gives."""
        handover: Future[None] = Future()
        # So that a client who leaves cannot cancel it for the others.
        handover.set_running_or_notify_cancel()
        with self._quiet:
            self._handover = handover
            self._quiet.wait_for(lambda: not self._answering)
        # If this fails the calls go on waiting, since half-loaded weights must answer nobody.
        self._model = load()
        self._handover = None
        handover.set_result(None)

    def begin(self, query: Query, seed: int, on_progress: Callable[[], object] | None) -> Answer:
        with self._quiet:
            if handover := self._handover:

                async def later() -> Answer:
                    await asyncio.wrap_future(handover)
                    return self.begin(query, seed, on_progress)

                return Deferred(later)
            answer = self._model.begin(query, seed, on_progress)
            self._answering += 1
        answer.reply.add_done_callback(self._count_off)
        return answer

    def _count_off(self, _: object) -> None:
        with self._quiet:
            self._answering -= 1
            self._quiet.notify()

    async def close(self) -> None:
        await self._model.close()
