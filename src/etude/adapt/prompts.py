"""Messages and tools to the text of a prompt, for any chat template."""

import json
from dataclasses import dataclass
from typing import Any

from etude.adapt.tool_formats import TOOL_FORMATS, ToolFormat
from etude.schema.queries import Query, tool_call
from etude.schema.records import Json
from etude.schema.sampling import ChatFormat

THINK, END_THINK = "<think>", "</think>"

_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Sounds the depth.",
        "parameters": {"type": "object", "properties": {"unit": {"type": "string"}}},
    },
}
_PROBE_USE = ("probe", {"unit": "fathom"})


class Refused(ValueError):
    """The model cannot be asked this."""

    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.param = param


@dataclass(frozen=True)
class Prompt:
    text: str
    opening: str = ""  # the end of `text` that begins the reply, and that the model did not choose


class Dialect:
    """How one model is told of tools and reasoning, found by trying its template."""

    def __init__(self, chat: ChatFormat, tool_format: str = "auto") -> None:
        self._chat = chat
        native = _native_format(chat)
        self.tool_format_name = (native or "hermes") if tool_format == "auto" else tool_format
        self.tool_format: ToolFormat = TOOL_FORMATS[self.tool_format_name]
        self.has_native_tools = native == self.tool_format_name
        self.reasons = END_THINK in chat.source or THINK in chat.source

    def prompt(self, query: Query, default_thinking: bool | None = None) -> Prompt:
        thinking = default_thinking if query.enable_thinking is None else query.enable_thinking
        messages = [_for_template(message) for message in query.messages]
        # `strict` is checked on the reply, and would only lengthen the prompt.
        tools = [
            tool | {"function": {k: v for k, v in tool["function"].items() if k != "strict"}}
            for tool in query.tools
        ]
        if not self.has_native_tools:
            messages, tools = self._with_tools_as_text(messages, tools), []
        flags = self.thinking_flags(thinking)
        try:
            text = self._chat.render(messages, tools or None, **flags)
        except ValueError as error:
            raise Refused(str(error), "messages") from error
        is_thinking = self.reasons and text.rstrip().endswith(THINK)
        forced = ""
        if query.tool_choice == "required":
            only, *others = query.callable_tools
            forced = self.tool_format.opening(None if others else only)
            forced = f"\n{END_THINK}\n\n{forced}" if is_thinking else forced
        return Prompt(text + forced, THINK * is_thinking + forced)

    def thinking_flags(self, thinking: bool | None) -> dict[str, bool]:
        if thinking is not None and "enable_thinking" in self._chat.source:
            return {"enable_thinking": thinking}
        if thinking not in (None, self.reasons):
            raise Refused(
                f"This model's chat template cannot turn reasoning {'on' if thinking else 'off'}.",
                "enable_thinking",
            )
        return {}

    def _with_tools_as_text(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        plain: list[Json] = []
        for before, message in zip([{}, *messages], messages, strict=False):
            if message["role"] == "tool":
                text = f"<tool_response>\n{message['content']}\n</tool_response>"
                # Many templates insist that user and assistant take turns.
                earlier = plain.pop()["content"] + "\n" if before.get("role") == "tool" else ""
                message = {"role": "user", "content": earlier + text}
            elif calls := message.pop("tool_calls", None):
                uses = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
                parts = [message["content"], self.tool_format.write(uses)]
                message = message | {"content": "\n".join(filter(None, parts))}
            plain.append(message)
        if not tools:
            return plain
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        guide = f"You can use these tools:\n{listing}\nTo use one, reply in this form:\n"
        guide += self.tool_format.example
        first, *rest = plain
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{guide}"}, *rest]
        if _takes_system_message(self._chat):
            return [{"role": "system", "content": guide}, *plain]
        return [first | {"content": f"{guide}\n\n{first['content']}"}, *rest]


def _for_template(message: Json) -> Json:
    """Templates know no `developer`, and want a call's arguments as an object."""
    content = message["content"] or ""
    if not isinstance(content, str):
        kinds = ", ".join(sorted({str(part.get("type")) for part in content} - {"text"}))
        raise Refused(f"This model reads only text, not {kinds}.", "messages")
    role = "system" if message["role"] == "developer" else message["role"]
    calls = [
        call
        | {"function": call["function"] | {"arguments": _parsed(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"role": role, "content": content} | ({"tool_calls": calls} if calls else {})


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments


def _native_format(chat: ChatFormat) -> str | None:
    """The format in which the template writes calls, if it shows tools and their results too."""
    name, arguments = _PROBE_USE
    call = tool_call("probe0001", name, json.dumps(arguments))
    messages: list[Json] = [
        {"role": "user", "content": "How deep?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Nine in all."},
    ]
    try:
        text = chat.render([_for_template(message) for message in messages], [_PROBE_TOOL])
    except ValueError:
        return None
    if "Sounds the depth." not in text or "Nine in all." not in text:
        return None
    squeezed = "".join(text.split())
    written = {name: "".join(f.write([_PROBE_USE]).split()) for name, f in TOOL_FORMATS.items()}
    return next((name for name, call_text in written.items() if call_text in squeezed), None)


def _takes_system_message(chat: ChatFormat) -> bool:
    try:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        return "Be brief." in chat.render(messages)
    except ValueError:
        return False
