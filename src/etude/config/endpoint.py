"""The settings of a model behind an OpenAI-compatible endpoint."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from etude.config.secrets import KEY_REFERENCE
from etude.config.section import Limit, Positive, Section
from etude.schema.identity import digest


class EndpointSettings(Section):
    base_url: str | None = None
    model: str | None = None
    api_key: Limit[str | None] = None  # stays `${oc.env:NAME}`, and is read only where it is sent
    max_retries: Limit[Annotated[int, Field(ge=0)]] = 5
    timeout_seconds: Limit[Positive] = 600

    @property
    def key(self) -> str:
        """What tells it from other endpoints, whatever its limits."""
        return digest(self.base_url, self.model)

    @field_validator("api_key", mode="before")
    @classmethod
    def _refuse_written_keys(cls, value: object) -> object:
        if value is not None and not KEY_REFERENCE.fullmatch(str(value)):
            raise ValueError(
                'a key written here would be saved with the run. Write "${oc.env:NAME}", and set '
                "NAME in the environment or in .env"
            )
        return value

    @field_validator("base_url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "")
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if url is not None and (not is_http or parts.password or parts.query):
            raise ValueError("write it as http://host:port/v1, with no password and no query")
        return url


class AuxiliarySettings(EndpointSettings):
    base_url: str
    model: str
