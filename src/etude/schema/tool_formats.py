"""The ways in which models write a tool call as text. `model.tool_format` names one."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from etude.schema.records import Json
from etude.schema.text import json_text

ToolUse = tuple[str, Json]  # a tool's name and its arguments


@dataclass(frozen=True)
class ToolFormat:
    """A syntax for tool calls: JSON objects, with or without tags around them."""

    opener: str  # without one, a reply is calls only if it starts with `{`
    closer: str
    separator: str
    arguments_key: str

    @property
    def example(self) -> str:
        body = f'{{"name": <its name>, "{self.arguments_key}": <a JSON object>}}'
        return f"{self.opener}\n{body}\n{self.closer}".strip()

    def write(self, uses: Iterable[tuple[str, object]]) -> str:
        bodies = [json_text({"name": name, self.arguments_key: given}) for name, given in uses]
        return self.separator.join(f"{self.opener}\n{b}\n{self.closer}".strip() for b in bodies)

    def text_before_calls(self, text: str) -> str:
        """The part of an unfinished reply that no further text can turn into a call."""
        if not self.opener:
            return "" if text.lstrip().startswith("{") else text.rstrip()
        return without_partial(text.partition(self.opener)[0], [self.opener]).rstrip()

    def read(self, text: str) -> tuple[str, list[ToolUse]]:
        """The text around the calls, and the calls; ValueError if any is malformed."""
        if not self.opener:
            return ("", self._read_bare(text)) if text.lstrip().startswith("{") else (text, [])
        around, uses = [], []
        while self.opener in text:
            before, _, text = text.partition(self.opener)
            use, text = _read_use(text)
            # Models often end their turn in place of the last closing tag.
            if text and not text.startswith(self.closer):
                raise ValueError("a call is not closed")
            around.append(before.rstrip())
            uses.append(use)
            text = text.removeprefix(self.closer)
        return "".join([*around, text.rstrip() if uses else text]), uses

    def _read_bare(self, text: str) -> list[ToolUse]:
        uses = []
        while text.strip():
            use, text = _read_use(text)
            uses.append(use)
            text = text.removeprefix(self.separator.strip())
        return uses


TOOL_FORMATS = {
    "hermes": ToolFormat("<tool_call>", "</tool_call>", "\n", "arguments"),
    "llama3_json": ToolFormat("", "", "; ", "parameters"),
}
if TYPE_CHECKING:
    ToolFormatName = str
else:
    ToolFormatName = Literal["auto", *TOOL_FORMATS]


def without_partial(text: str, markers: Iterable[str]) -> str:
    """`text` less any ending that could be the start of one of `markers`."""
    held = 0
    for marker in markers:
        sizes = range(min(len(marker) - 1, len(text)), held, -1)
        held = next((size for size in sizes if text.endswith(marker[:size])), held)
    return text[: len(text) - held]


def _read_use(text: str) -> tuple[ToolUse, str]:
    """JSON decides where a call ends, since a closing tag may stand inside a string."""
    call, rest = _read_value(text)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("a call has no name")
    keys = call.keys() - {"name", "type"}
    if len(keys) > 1 or keys - {"arguments", "parameters"}:
        raise ValueError("a call has unknown keys")
    arguments, extra = call[keys.pop()] if keys else {}, ""
    # Some models, such as Granite, write the object inside a string, as OpenAI's API does.
    if isinstance(arguments, str):
        arguments, extra = _read_value(arguments)
    if extra or not isinstance(arguments, dict):
        raise ValueError("a call's arguments are no object")
    return (call["name"], arguments), rest


def _read_value(text: str) -> tuple[Any, str]:
    text = text.lstrip()
    try:
        value, end = json.JSONDecoder().raw_decode(text)
        # What cannot be sent on as JSON, such as NaN or half a character, fails here.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("a call is nested too deeply") from None
    return value, text[end:].lstrip()
