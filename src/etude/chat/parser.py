"""A model's text to its reasoning, content and tool calls."""

import json
from collections.abc import Sequence

from etude.chat.renderer import END_THINK, THINK
from etude.chat.tool_formats import ToolFormat, ToolUse, without_partial
from etude.schema.identity import digest
from etude.schema.queries import AssistantMessage, Query, tool_call
from etude.schema.records import Json


class ReplyReader:
    """What `unfinished` gives always starts what `finished` will give, so it can be streamed."""

    def __init__(self, query: Query, tool_format: ToolFormat, reasons: bool, opening: str) -> None:
        self._query = query
        self._tools = query.callable_tools
        self._format = tool_format
        self._reasons = reasons
        self._opening = opening

    def unfinished(self, text: str) -> AssistantMessage:
        # The last bytes of a character may be still to come.
        text = before_stop(text.rstrip("\ufffd"), self._query.stop)
        text = self._opening + without_partial(text, self._query.stop)
        if self._reasons and THINK.startswith(text.lstrip()):
            return AssistantMessage()
        if self._reasons and text.lstrip().startswith(THINK) and END_THINK not in text:
            text = without_partial(text, [END_THINK])
        reasoning, content = self._split_reasoning(text)
        return AssistantMessage(
            self._format.text_before_calls(content) if self._tools else content, reasoning
        )

    def finished(self, text: str, seed: int) -> AssistantMessage:
        """A malformed call stays in the content, for the agent to deal with."""
        reasoning, content = self._split_reasoning(
            self._opening + before_stop(text, self._query.stop)
        )
        try:
            around, uses = self._format.read(content) if self._tools else (content, [])
        except ValueError:
            return AssistantMessage(content, reasoning)
        if not all(self._is_allowed(use) for use in uses):
            return AssistantMessage(content, reasoning)
        calls = [
            tool_call(f"call_{digest(seed, at)}", name, json.dumps(given, ensure_ascii=False))
            for at, (name, given) in enumerate(uses)
        ]
        return AssistantMessage(
            around, reasoning, calls if self._query.parallel_tool_calls else calls[:1]
        )

    def _split_reasoning(self, text: str) -> tuple[str, str]:
        if not (self._reasons and text.lstrip().startswith(THINK)):
            return "", text
        reasoning, _, content = text.lstrip().removeprefix(THINK).partition(END_THINK)
        return reasoning.strip(), content.lstrip()

    def _is_allowed(self, use: ToolUse) -> bool:
        name, arguments = use
        tool = self._tools.get(name)
        return tool is not None and (not tool.get("strict") or _fits(arguments, tool))


def before_stop(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.index(marker) for marker in stop if marker in text), default=None)]


def _fits(arguments: Json, tool: Json) -> bool:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    try:
        # The empty registry keeps a `$ref` from fetching anything.
        validator = Draft202012Validator(tool.get("parameters", {}), registry=Registry())
        return bool(validator.is_valid(arguments))
    except Exception:  # a valid schema may still refer to anything, or hold any number
        return False
