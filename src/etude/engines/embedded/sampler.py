"""A sampler whose thread batches requests as they arrive."""

import threading
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from etude.chat.stopping import stop_ids
from etude.chat.template import ChatTemplate
from etude.config.settings import ModelSettings
from etude.engines.embedded.attention import why_tree_unsupported
from etude.engines.embedded.distribution import draw
from etude.engines.embedded.request import Request
from etude.engines.embedded.settings import EmbeddedSamplerSettings
from etude.engines.embedded.tree_decoder import TreeDecoder
from etude.engines.embedded.weights import ReloadableWeights, load_weights
from etude.engines.runtime import begin_sampling, end_sampling, release_openmp_threads, share_cores
from etude.schema.errors import explain_out_of_memory
from etude.schema.sampling import Completion, Decoding, Listener

_TREE_HINT = "Lower sampler.cache_mb or sampler.batch_tokens, or else model.max_model_len."
_PLAIN_HINT = "Lower runners.concurrency or model.max_model_len."
_BATCH_SIZE = 32


class PlainDecoder:
    """Decodes with Transformers' own `generate`, for models that a tree cannot express."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # The model's own defaults, such as a repetition penalty, would change the distribution.
        model.generation_config = GenerationConfig(do_sample=False)
        self.running: list[Request] = []

    def step(self, waiting: deque[Request]) -> None:
        """Completes one batch. Its prompts are equally long: padding leaks into recurrent state."""
        length = len(waiting[0].prompt_ids)
        self.running = [request for request in waiting if len(request.prompt_ids) == length]
        del self.running[_BATCH_SIZE:]
        for request in self.running:
            waiting.remove(request)
        prompts = torch.tensor([r.prompt_ids for r in self.running], device=self._model.device)
        self._model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=max(request.tokens_left for request in self.running),
            logits_processor=[self._force_drawn_tokens],
            stopping_criteria=[self._finished],
        )
        self.running = []

    def _force_drawn_tokens(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        tokens, logprobs = draw(
            logits,
            settings=[request.settings for request in self.running],
            rows=range(len(self.running)),
            uniforms=[request.next_uniform() for request in self.running],
        )
        for request, token, logprob, row in zip(
            self.running, tokens, logprobs, logits, strict=True
        ):
            if not request.future.done():
                request.append(token, logprob, row)
        chosen = torch.tensor(tokens, device=logits.device)[:, None]
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0)

    def _finished(self, input_ids: Tensor, scores: Tensor, **_: object) -> Tensor:
        return torch.tensor([r.future.done() for r in self.running], device=input_ids.device)


class EmbeddedSampler:
    """The in-process sampler. It serves one set of weights, so its cache is never stale."""

    @explain_out_of_memory("sampling", _TREE_HINT)
    def __init__(
        self,
        model: Any,
        settings: EmbeddedSamplerSettings,
        max_model_len: int,
        stop_ids: Collection[int],
    ) -> None:
        self.max_model_len = max_model_len
        self._stop_ids = stop_ids
        share_cores()
        decoder = (
            PlainDecoder(model)
            if why_tree_unsupported(model)
            else TreeDecoder(model, settings, max_model_len)
        )
        release_openmp_threads()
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
        hint = _TREE_HINT if isinstance(decoder, TreeDecoder) else _PLAIN_HINT
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._arrived or waiting or decoder.running or self._stopped_by
                )
                waiting.extend(self._arrived)
                self._arrived.clear()
                if self._stopped_by:
                    break
            begin_sampling(self)
            try:
                with explain_out_of_memory("sampling", hint):
                    decoder.step(waiting)
            except Exception as error:
                # A step that fails leaves half-written nodes, so nothing more may be sampled.
                self._stop(error)
            if not (waiting or decoder.running):
                end_sampling(self)
        end_sampling(self)
        for request in [*waiting, *decoder.running]:
            if not request.future.done():
                request.future.set_exception(self._stopped_by)


class EmbeddedEngine:
    """A `persistent` one keeps its model, and puts each later checkpoint's weights into it."""

    def __init__(
        self,
        model: ModelSettings,
        settings: EmbeddedSamplerSettings,
        root: Path,
        persistent: bool = False,
    ) -> None:
        self._model, self._settings, self._root, self._persistent = (
            model,
            settings,
            root,
            persistent,
        )
        self._kept: ReloadableWeights | None = None
        self._sampler: EmbeddedSampler | None = None

    def load(self, checkpoint: Path | None) -> tuple[ChatTemplate, EmbeddedSampler]:
        self._close_sampler()
        if self._kept and checkpoint:
            self._kept.reload(checkpoint)
            return self._chat, self._start(self._kept.model)
        weights = load_weights(self._model, self._root, checkpoint)
        self._chat: ChatTemplate = ChatTemplate(weights.folder)
        self._stop_ids = {*stop_ids(weights.folder, self._chat.tokenizer)}
        self._kept = ReloadableWeights(weights) if self._persistent else None
        return self._chat, self._start(self._kept.model if self._kept else weights.for_sampling())

    def close(self) -> None:
        self._close_sampler()
        self._kept = None

    def _start(self, model: Any) -> EmbeddedSampler:
        limit = self._model.max_model_len
        self._sampler = EmbeddedSampler(model, self._settings, limit, self._stop_ids)
        return self._sampler

    def _close_sampler(self) -> None:
        if self._sampler:
            self._sampler.close()
