"""The embedded sampler's requests."""

import random
from collections.abc import Collection
from concurrent.futures import Future

from torch import Tensor

from etude.engines.embedded.distribution import likeliest
from etude.schema.sampling import Completion, Decoding, Listener, Token


class Request:
    """One completion in progress, with the future that its caller waits on."""

    def __init__(
        self,
        prompt_ids: list[int],
        decoding: Decoding,
        stop_ids: Collection[int],
        listener: Listener | None = None,
    ) -> None:
        self.prompt_ids = prompt_ids
        self.decoding = decoding
        self.future: Future[Completion] = Future()
        self.token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._stop_ids = stop_ids
        self._listener = listener
        # Its own stream, so that what else is in the batch cannot change its draws.
        self._random = random.Random(decoding.seed)
        self.future.set_running_or_notify_cancel()

    @property
    def settings(self) -> tuple[float, float]:
        return float(self.decoding.temperature), float(self.decoding.top_p)

    @property
    def tokens_left(self) -> int:
        return self.decoding.max_tokens - len(self.token_ids)

    def next_uniform(self) -> float:
        return self._random.random()

    def append(self, token: int, logprob: float, logits: Tensor) -> None:
        """Adds a token, and resolves the future if it is the last."""
        self.token_ids.append(token)
        self._logprobs.append(logprob)
        is_end, count = token in self._stop_ids, self.decoding.top_logprobs
        others = likeliest(logits, *self.settings, count) if count else []
        is_stopped = self._listener and self._listener(Token(token, logprob, others, is_end))
        if is_end or is_stopped:
            self.future.set_result(Completion(self.token_ids, self._logprobs, "stop"))
        elif self.tokens_left == 0:
            self.future.set_result(Completion(self.token_ids, self._logprobs, "length"))
