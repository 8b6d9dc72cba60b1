"""The boundary between the gateway, which speaks text, and a sampler, which speaks token ids."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, Protocol

from etude.schema.records import Json


@dataclass(frozen=True)
class Decoding:
    temperature: float
    top_p: float
    max_tokens: int
    seed: int = 0


@dataclass(frozen=True)
class Completion:
    """`logprobs` are those of the distribution sampled from, after temperature and top-p."""

    token_ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]


class Sampler(Protocol):
    @property
    def max_model_len(self) -> int: ...

    def submit(self, prompt_ids: list[int], decoding: Decoding) -> Future[Completion]:
        """Starts a completion. The prompt and `max_tokens` must fit `max_model_len`."""


class ChatFormat(Protocol):
    def encode(self, messages: list[Json]) -> list[int]:
        """The prompt for the next assistant turn; ValueError if the template refuses."""

    def decode(self, token_ids: list[int]) -> str: ...


@dataclass(frozen=True)
class Policy:
    """One version's weights, ready to answer."""

    model: str
    weights_id: str
    chat: ChatFormat
    sampler: Sampler
