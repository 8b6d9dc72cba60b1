"""A completion in progress."""

import random
from collections.abc import Collection
from concurrent.futures import Future

from etude.schema.sampling import Completion, Decoding


class Request:
    def __init__(
        self, prompt_ids: list[int], decoding: Decoding, stop_ids: Collection[int]
    ) -> None:
        self.prompt_ids = prompt_ids
        self.decoding = decoding
        self.future: Future[Completion] = Future()
        self.token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._stop_ids = stop_ids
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

    def append(self, token: int, logprob: float) -> None:
        """Resolves the future if this token is the last."""
        self.token_ids.append(token)
        self._logprobs.append(logprob)
        if token in self._stop_ids:
            self.future.set_result(Completion(self.token_ids, self._logprobs, "stop"))
        elif self.tokens_left == 0:
            self.future.set_result(Completion(self.token_ids, self._logprobs, "length"))
