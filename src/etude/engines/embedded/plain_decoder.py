"""Decodes with Transformers' own `generate`, for models that a tree cannot express."""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from etude.engines.embedded.distribution import draw
from etude.engines.embedded.request import Request

_BATCH_SIZE = 32


class PlainDecoder:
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
