"""A query to the ids of its prompt, or to a refusal that costs little however long it is."""

from datetime import datetime

from etude.chat.renderer import Refused, Renderer
from etude.config.settings import ModelSettings
from etude.schema.queries import Query
from etude.schema.records import Json
from etude.schema.sampling import ChatFormat
from etude.utils.http import ApiError

# A tokenizer takes some hundred bytes for each character, so a long text is counted in pieces.
_PIECE = 2**15
# Far more than the tokens that a cut between two pieces adds.
_CUT_TOKENS = 64


class PromptEncoder:
    def __init__(
        self, settings: ModelSettings, chat: ChatFormat, limit: int, now: datetime | None
    ) -> None:
        self.renderer = Renderer(chat, settings.tool_format, now)
        self._chat, self._limit, self._thinking = chat, limit, settings.enable_thinking

    def encode(self, query: Query) -> tuple[list[int], str]:
        """The ids, which leave room for a reply, and the text of theirs that begins it."""
        opening = ""
        if query.prompt is None:
            # Each takes a token at the least, and some templates are slow for many.
            if len(query.messages) + len(query.tools) >= self._limit:
                raise self._too_long("more")
            try:
                prompt = self.renderer.prompt(query, self._thinking)
            except Refused as error:
                raise ApiError(400, "invalid_value", str(error), error.param) from error
            ids, opening = self._ids(prompt.text, is_raw=False), prompt.opening
        elif isinstance(query.prompt, str):
            ids = self._ids(query.prompt, is_raw=True)
        else:
            ids = query.prompt
        if len(ids) >= self._limit:
            raise self._too_long(str(len(ids)))
        if not ids or not 0 <= min(ids) <= max(ids) < self._chat.vocabulary_size:
            last = self._chat.vocabulary_size - 1
            message = f"The prompt must be one or more tokens, with ids from 0 to {last}."
            raise ApiError(400, "invalid_value", message, "prompt")
        # Last, since it is slow for a schema that no context could hold.
        _check_strict_schemas(query.tools)
        return ids, opening

    def _ids(self, text: str, is_raw: bool) -> list[int]:
        at_least = 0
        for start in range(0, len(text) - _PIECE, _PIECE):
            piece = self._chat.encode(text[start : start + _PIECE], is_raw=is_raw)
            if (at_least := at_least + len(piece) - _CUT_TOKENS) >= self._limit:
                raise self._too_long("more")
        return self._chat.encode(text, is_raw=is_raw)

    def _too_long(self, size: str) -> ApiError:
        message = (
            f"This model's maximum context length is {self._limit} tokens (model.max_model_len), "
            f"and the prompt takes {size}."
        )
        return ApiError(400, "context_length_exceeded", message, "messages")


def _check_strict_schemas(tools: list[Json]) -> None:
    for at, function in enumerate(tool["function"] for tool in tools):
        if function.get("strict") and function.get("parameters"):
            from jsonschema import Draft202012Validator, SchemaError

            try:
                Draft202012Validator.check_schema(function["parameters"])
            except (SchemaError, OverflowError, RecursionError) as error:
                param, problem = f"tools.{at}.function", getattr(error, "message", error)
                message = f"{param}: its parameters are no JSON schema: {problem}."
                raise ApiError(400, "invalid_value", message, param) from None
