"""A sampler whose thread batches requests as they arrive."""

import threading
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

import torch

from etude.config.settings import SamplerSettings
from etude.engines.embedded import turns
from etude.engines.embedded.memory import PLAIN_SAMPLING, SAMPLING, naming_limits
from etude.engines.embedded.plain_decoder import PlainDecoder
from etude.engines.embedded.request import Request
from etude.engines.embedded.support import why_no_tree
from etude.engines.embedded.tree_decoder import TreeDecoder
from etude.engines.runtime import dismiss_helper_threads, share_cores
from etude.schema.sampling import Completion, Decoding, Listener


class EmbeddedSampler:
    """Serves one set of weights for its whole life, so its cache cannot outlive an update."""

    @naming_limits("sampling", SAMPLING)
    def __init__(
        self, model: Any, settings: SamplerSettings, max_model_len: int, stop_ids: Collection[int]
    ) -> None:
        self.max_model_len = max_model_len
        self._stop_ids = stop_ids
        share_cores()
        decoder = (
            PlainDecoder(model)
            if why_no_tree(model)
            else TreeDecoder(model, settings, max_model_len)
        )
        dismiss_helper_threads()
        self._changed = threading.Condition()
        self._arrived: list[Request] = []
        self._stopped_by: Exception | None = None
        # Only the thread holds the model and the cache, so closing frees them whoever still
        # holds the sampler.
        self._thread = threading.Thread(target=self._serve, args=(decoder,), daemon=True)
        self._thread.start()

    @property
    def is_lost(self) -> bool:
        return self._stopped_by is not None

    def submit(
        self, prompt_ids: list[int], decoding: Decoding, listener: Listener | None = None
    ) -> Future[Completion]:
        decoding.check_fit(prompt_ids, self.max_model_len)
        request = Request(prompt_ids, decoding, self._stop_ids, listener)
        with self._changed:
            if self._stopped_by:
                request.future.set_exception(self._stopped_by)
            else:
                self._arrived.append(request)
                self._changed.notify()
        return request.future

    def close(self) -> None:
        self._stop(RuntimeError("the sampler was closed"))
        self._thread.join()

    def _stop(self, reason: Exception) -> None:
        with self._changed:
            self._stopped_by = self._stopped_by or reason
            self._changed.notify()

    @torch.inference_mode()
    def _serve(self, decoder: TreeDecoder | PlainDecoder) -> None:
        waiting: deque[Request] = deque()
        hint = SAMPLING if isinstance(decoder, TreeDecoder) else PLAIN_SAMPLING
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._arrived or waiting or decoder.running or self._stopped_by
                )
                waiting.extend(self._arrived)
                self._arrived.clear()
                if self._stopped_by:
                    break
            turns.wait_to_sample(self)
            try:
                with naming_limits("sampling", hint):
                    decoder.step(waiting)
            except Exception as error:
                # A step that fails leaves half-written nodes, so nothing more may be sampled.
                self._stop(error)
            if not (waiting or decoder.running):
                turns.rest(self)
        turns.rest(self)
        for request in [*waiting, *decoder.running]:
            if not request.future.done():
                request.future.set_exception(self._stopped_by)
