"""The sections that say how replies are sampled: `collect` and `evaluate`."""

import re
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from etude.config.endpoint import AuxiliarySettings
from etude.config.section import Count, NonNegative, Positive, Section
from etude.schema.records import Json
from etude.schema.sampling import DECODING_KEYS, Decoding

TopP = Annotated[float, Field(gt=0, le=1)]

_LEFT_OPEN = "left_open"


class DecodingSettings(Section):
    """A key that is missing or null has its default here, and is left to an endpoint."""

    temperature: NonNegative
    top_p: TopP = 1.0
    max_tokens: Count = 256

    @property
    def left_open(self) -> list[str]:
        return [key for key in DECODING_KEYS if key not in self.model_fields_set]

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.temperature, self.top_p, self.max_tokens, left_open=(*self.left_open,))

    def alone(self) -> "DecodingSettings":
        """A copy without the other keys of its section."""
        return DecodingSettings(**self.model_dump(include=set(DecodingSettings.model_fields)))

    @model_serializer(mode="wrap")
    def _save_what_is_left_open(self, dump: SerializerFunctionWrapHandler) -> Json:
        """A saved plan spells out every default, which would then pass for the user's choice."""
        return {**self.dump_with_references(dump), _LEFT_OPEN: self.left_open}

    @model_validator(mode="wrap")
    @classmethod
    def _read_what_is_left_open(cls, values: Any, read: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(values, dict):
            return read(values)
        given = {k: v for k, v in values.items() if v is not None or k not in DECODING_KEYS}
        left_open = given.pop(_LEFT_OPEN) if isinstance(given.get(_LEFT_OPEN), list) else []
        section = read(given)
        section.model_fields_set.difference_update(k for k in DECODING_KEYS if k in left_open)
        return section


class CollectSettings(DecodingSettings):
    tasks: Count = 32
    group_size: Count = 8
    temperature: Positive = 1.0
    trained_agents: str | None = None

    @field_validator("trained_agents")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern


class EvaluateSettings(DecodingSettings):
    val_tasks: Count = 100
    test_tasks: Annotated[int, Field(ge=2)] = 200
    samples: Count = 1
    temperature: NonNegative = 0.0
    pass_reward: float = 1.0
    tips: bool = False
    slices: list[str] = []
    baseline: AuxiliarySettings | None = None  # None is the champion, or else v0

    @field_validator("baseline", mode="before")
    @classmethod
    def _read_the_default(cls, value: object) -> object:
        if isinstance(value, str) and value != "champion":
            raise ValueError("write `champion`, or an endpoint as {base_url: ..., model: ...}")
        return None if value == "champion" else value
