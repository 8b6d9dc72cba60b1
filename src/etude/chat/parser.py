"""A model's text to its reasoning, content and tool calls."""

import json
from collections.abc import Sequence

from etude.chat.template import RenderError
from etude.schema.identity import digest
from etude.schema.messages import AssistantMessage, ToolCall
from etude.schema.queries import Query
from etude.schema.records import Json
from etude.schema.tool_formats import ToolFormat, ToolUse, without_partial

THINK, END_THINK = "<think>", "</think>"


class ReplyParser:
    """Parses one reply. What `unfinished` gives starts what `finished` will, so it can stream."""

    def __init__(self, query: Query, tool_format: ToolFormat, reasons: bool, opening: str) -> None:
        self._query, self._tools = query, query.callable_tools
        self._format, self._reasons, self._opening = tool_format, reasons, opening

    def unfinished(self, text: str) -> AssistantMessage:
        # The last bytes of a character may be still to come.
        text = _before_stop(text.rstrip("\ufffd"), self._query.stop)
        text = self._opening + without_partial(text, self._query.stop)
        if self._reasons and THINK.startswith(text.lstrip()):
            return AssistantMessage()
        if self._reasons and text.lstrip().startswith(THINK) and END_THINK not in text:
            text = without_partial(text, [END_THINK])
        reasoning, content = self._split_reasoning(text)
        shown = self._format.text_before_calls(content) if self._tools else content
        return AssistantMessage(shown, reasoning)

    def finished(self, text: str, seed: int) -> AssistantMessage:
        """The whole message. A malformed call stays in the content, for the agent to deal with."""
        text = self._opening + _before_stop(text, self._query.stop)
        reasoning, content = self._split_reasoning(text)
        try:
            around, uses = self._format.read(content) if self._tools else (content, [])
        except ValueError:
            return AssistantMessage(content, reasoning)
        if not all(self._is_allowed(use) for use in uses):
            return AssistantMessage(content, reasoning)
        calls = [
            ToolCall(f"call_{digest(seed, at)}", name, json.dumps(given, ensure_ascii=False))
            for at, (name, given) in enumerate(uses)
        ]
        calls = calls if self._query.parallel_tool_calls else calls[:1]
        return AssistantMessage(around, reasoning, calls)

    def _split_reasoning(self, text: str) -> tuple[str, str]:
        if not (self._reasons and text.lstrip().startswith(THINK)):
            return "", text
        reasoning, _, content = text.lstrip().removeprefix(THINK).partition(END_THINK)
        return reasoning.strip(), content.lstrip()

    def _is_allowed(self, use: ToolUse) -> bool:
        name, arguments = use
        tool = self._tools.get(name)
        return tool is not None and (not tool.get("strict") or _fits(arguments, tool))


def _before_stop(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.index(marker) for marker in stop if marker in text), default=None)]


def check_strict_schemas(tools: list[Json]) -> None:
    """Refuses a strict tool against whose schema no call could be checked."""
    for at, function in enumerate(tool["function"] for tool in tools):
        if function.get("strict") and function.get("parameters"):
            from jsonschema import Draft202012Validator, SchemaError

            try:
                Draft202012Validator.check_schema(function["parameters"])
            except (SchemaError, OverflowError, RecursionError) as error:
                param, problem = f"tools.{at}.function", getattr(error, "message", error)
                message = f"{param}: its parameters are no JSON schema: {problem}."
                raise RenderError(message, param) from None


def _fits(arguments: Json, tool: Json) -> bool:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    try:
        # The empty registry keeps a `$ref` from fetching anything.
        validator = Draft202012Validator(tool.get("parameters", {}), registry=Registry())
        return bool(validator.is_valid(arguments))
    except Exception:  # a valid schema may still refer to anything, or hold any number
        return False
