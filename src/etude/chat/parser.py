"""A model's text to its reasoning, content and tool calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from etude.schema.identity import digest
from etude.schema.messages import AssistantMessage, ToolCall
from etude.schema.queries import Query
from etude.schema.tool_formats import ToolFormat, without_partial

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ReplyParser:
    """Parses one reply. What `unfinished` gives starts what `finished` will, so it can stream."""

    query: Query
    tool_format: ToolFormat
    reasons: bool
    opening: str  # the start of the reply, with which the prompt ended
    may_reason: bool = True  # the template has not closed the reasoning itself

    def unfinished(self, text: str) -> AssistantMessage:
        # The last bytes of a character may be still to come.
        text = _before_stop(text.rstrip("\ufffd"), self.query.stop)
        text = self.opening + without_partial(text, self.query.stop)
        if self.reasons and THINK.startswith(text.lstrip()):
            return AssistantMessage()
        if self.reasons and text.lstrip().startswith(THINK) and END_THINK not in text:
            text = without_partial(text, [END_THINK])
        reasoning, content = self._split_reasoning(text)
        has_tools = self.query.callable_tools
        shown = self.tool_format.text_before_calls(content) if has_tools else content
        return AssistantMessage(shown, reasoning)

    def finished(self, text: str, seed: int) -> AssistantMessage:
        """The whole message. A malformed call stays in the content, for the agent to deal with."""
        text = self.opening + _before_stop(text, self.query.stop)
        reasoning, content = self._split_reasoning(text)
        tools = self.query.callable_tools
        try:
            around, uses = self.tool_format.read(content) if tools else (content, [])
        except ValueError:
            return AssistantMessage(content, reasoning, has_malformed_call=True)
        if not all(name in tools for name, _ in uses):
            return AssistantMessage(content, reasoning, has_malformed_call=True)
        calls = [
            ToolCall(f"call_{digest(seed, at)}", name, json.dumps(given, ensure_ascii=False))
            for at, (name, given) in enumerate(uses)
        ]
        calls = calls if self.query.parallel_tool_calls else calls[:1]
        return AssistantMessage(around, reasoning, calls)

    def _split_reasoning(self, text: str) -> tuple[str, str]:
        if not (self.reasons and text.lstrip().startswith(THINK)):
            return "", text
        reasoning, _, content = text.lstrip().removeprefix(THINK).partition(END_THINK)
        return reasoning.strip(), content.lstrip()


def _before_stop(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.index(marker) for marker in stop if marker in text), default=None)]
