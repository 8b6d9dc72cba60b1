"""The boundary between the gateway, which speaks text, and a sampler, which speaks token ids."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, Protocol

DECODING_KEYS = ("temperature", "top_p", "max_tokens")
# What a chat template takes for the present wherever results are compared, cached or trained on.
FIXED_NOW = datetime(2026, 1, 1, 12)


@dataclass(frozen=True)
class Decoding:
    """The sampling parameters of one completion."""

    temperature: float
    top_p: float
    max_tokens: int
    seed: int = 0
    top_logprobs: int = 0  # how many of the likeliest tokens to report at each position
    left_open: tuple[str, ...] = ()  # those that nobody set, which an endpoint is not sent

    def check_fit(self, prompt_ids: list[int], max_model_len: int) -> None:
        if not 0 < len(prompt_ids) <= max_model_len - self.max_tokens:
            raise ValueError(f"a prompt and its reply must fit {max_model_len} tokens")


class Token(NamedTuple):
    """One sampled token, with its log-probability and its likeliest rivals."""

    id: int
    logprob: float
    likeliest: list[tuple[int, float]]
    is_end: bool  # the model's own end of its turn


# Hears of each token as it is drawn, on the sampler's thread. True ends the completion there.
Listener = Callable[[Token], bool]


@dataclass(frozen=True)
class Completion:
    """Sampled ids. `logprobs` are those of the distribution after temperature and top-p."""

    token_ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]


class Sampler(Protocol):
    """Samples completions from one set of weights."""

    @property
    def max_model_len(self) -> int: ...

    @property
    def is_lost(self) -> bool:
        """Whether it will answer nothing more."""

    def submit(
        self, prompt_ids: list[int], decoding: Decoding, listener: Listener | None = None
    ) -> Future[Completion]:
        """Starts a completion. The prompt and `max_tokens` must fit `max_model_len`."""
