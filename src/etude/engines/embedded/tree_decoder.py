"""Decodes all running requests together, one token a step, on a cached token tree."""

from collections import defaultdict, deque
from typing import Any

import torch

from etude.engines.embedded.attention import KVCache, tree_hidden_states
from etude.engines.embedded.distribution import draw
from etude.engines.embedded.request import Request
from etude.engines.embedded.settings import EmbeddedSamplerSettings
from etude.engines.embedded.tree import Branch, NodeIds, PrefixCache, TokenTree
from etude.schema.errors import TooLarge

_HEAD_ROWS = 64


class TreeDecoder:
    """Continuous batching over a prefix cache."""

    def __init__(self, model: Any, settings: EmbeddedSamplerSettings, max_model_len: int) -> None:
        self._model = model
        self._batch_tokens = settings.batch_tokens
        capacity = cache_capacity(model, settings, max_model_len)
        self._cache = PrefixCache(capacity)
        self._memory = KVCache(capacity)
        self._paths: dict[Request, NodeIds] = {}

    @property
    def running(self) -> list[Request]:
        return list(self._paths)

    def step(self, waiting: deque[Request]) -> None:
        """Gives one more token to each running request, and to those admitted from `waiting`."""
        branches = []
        # Neighbours in the tree share keys, so they should share attention blocks.
        for request in sorted(self._paths, key=lambda request: request.prompt_ids):
            branches.append(self._cache.hold(request.token_ids[-1:], self._paths[request]))
            self._paths[request] = branches[-1].path
        branches += self._admit(waiting)
        if uncomputed := [branch for branch in branches if branch.tokens]:
            tree_hidden_states(self._model, uncomputed, self._memory)
        self._draw_tokens()
        for request in self.running:
            if request.future.done():
                self._cache.release(self._paths.pop(request))

    def _admit(self, waiting: deque[Request]) -> list[Branch]:
        """Admits the requests whose longest reply fits, so that none is ever preempted."""
        branches: list[Branch] = []
        promised = sum(request.tokens_left for request in self._paths)
        new_tokens = 0
        while waiting and new_tokens < self._batch_tokens:
            promised += waiting[0].tokens_left
            if self._cache.room_after(waiting[0].prompt_ids) < promised:
                break
            branches.append(self._cache.hold(waiting[0].prompt_ids))
            self._paths[waiting.popleft()] = branches[-1].path
            new_tokens += len(branches[-1].tokens)
        return branches

    def _draw_tokens(self) -> None:
        """Draws each request's token. The head runs once for each distinct node and setting."""
        sharing = defaultdict(list)
        for request, path in self._paths.items():
            sharing[int(path[-1]), request.settings].append(request)
        distinct = list(sharing)
        for start in range(0, len(distinct), _HEAD_ROWS):
            chunk = distinct[start : start + _HEAD_ROWS]
            hidden = self._memory["hidden"][[node for node, _ in chunk]]
            requests = [request for key in chunk for request in sharing[key]]
            rows = [row for row, key in enumerate(chunk) for _ in sharing[key]]
            logits = self._model.get_output_embeddings()(hidden)
            tokens, logprobs = draw(
                logits,
                settings=[settings for _, settings in chunk],
                rows=rows,
                uniforms=[request.next_uniform() for request in requests],
            )
            for request, token, logprob, row in zip(requests, tokens, logprobs, rows, strict=True):
                request.append(token, logprob, logits[row])


@torch.inference_mode()
def cache_capacity(model: Any, settings: EmbeddedSamplerSettings, max_model_len: int) -> int:
    one_node = KVCache(1)
    tree_hidden_states(model, [TokenTree().extend([0])], one_node)
    megabytes = one_node.bytes_per_node / 2**20
    capacity = int(settings.cache_mb / megabytes)
    if capacity < max_model_len:
        raise TooLarge(
            f"sampler.cache_mb holds {capacity} tokens of this model, but one call "
            f"may take {max_model_len}. Raise it to {int(max_model_len * megabytes) + 1} or more, "
            "or lower model.max_model_len."
        )
    return capacity
