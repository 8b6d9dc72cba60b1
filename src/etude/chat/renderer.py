"""Messages and tools to the text of a prompt, for any chat template."""

import json
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Any

from etude.chat.tool_formats import TOOL_FORMATS, ToolFormat
from etude.schema.limits import nests_too_deeply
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
_PROBE_USES = [("probe", {"unit": "fathom"}), ("probe", {"unit": "league"})]
_RULE, _QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Deep?"}
_TWICE = [
    {"role": role, "content": f"Sounding {number}."}
    for number, role in enumerate(["user", "user", "assistant", "assistant", "user"])
]


class Refused(ValueError):
    """The model cannot be asked this."""

    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.param = param


@dataclass(frozen=True)
class Prompt:
    text: str
    opening: str = ""  # the end of `text` that begins the reply, and that the model did not choose


class Renderer:
    """How one model is told of tools and reasoning, found by trying its template.

    A template that prints the date prints `now`, or with none the clock's.
    """

    def __init__(
        self, chat: ChatFormat, tool_format: str = "auto", now: datetime | None = None
    ) -> None:
        self._chat, self._now = chat, now
        native = _native_format(chat)
        self.tool_format_name = (native or "hermes") if tool_format == "auto" else tool_format
        self.tool_format: ToolFormat = TOOL_FORMATS[self.tool_format_name]
        self.has_native_tools = native == self.tool_format_name
        # Some templates write no calls at all, and Llama 3's refuses two in one turn.
        self._writes_one, self._writes_several = (
            self.has_native_tools and _writes_calls(chat, self.tool_format, n) for n in (1, 2)
        )
        self._takes_first_system = _RULE["content"] in _try(chat, [_RULE, _QUESTION])
        later = [_RULE | {"content": "Be kind."}, _RULE, _QUESTION]
        self._takes_later_system = _RULE["content"] in _try(chat, later)
        self._takes_lone_system = _RULE["content"] in _try(chat, [_RULE])
        twice = _try(chat, _TWICE)
        self._takes_repeats = all(message["content"] in twice for message in _TWICE)
        self.reasons = END_THINK in chat.source or THINK in chat.source

    def prompt(self, query: Query, default_thinking: bool | None = None) -> Prompt:
        thinking = default_thinking if query.enable_thinking is None else query.enable_thinking
        messages = [_for_template(message) for message in query.messages]
        # `strict` is checked on the reply, and would only lengthen the prompt.
        tools = [
            tool | {"function": {k: v for k, v in tool["function"].items() if k != "strict"}}
            for tool in query.tools
        ]
        flags = self.thinking_flags(thinking)
        try:
            text = self._render(messages, tools, flags)
        except ValueError as error:
            raise Refused(str(error), "messages") from error
        is_thinking = self.reasons and text.rstrip().endswith(THINK)
        forced = ""
        if query.tool_choice == "required":
            only, *others = query.callable_tools
            forced = self.tool_format.opening(None if others else only)
            forced = f"\n{END_THINK}\n\n{forced}" if is_thinking else forced
        return Prompt(text + self._chat.as_text(forced), THINK * is_thinking + forced)

    def thinking_flags(self, thinking: bool | None) -> dict[str, bool]:
        if thinking is not None and "enable_thinking" in self._chat.source:
            return {"enable_thinking": thinking}
        if thinking not in (None, self.reasons):
            raise Refused(
                f"This model's chat template cannot turn reasoning {'on' if thinking else 'off'}.",
                "enable_thinking",
            )
        return {}

    def _render(self, messages: list[Json], tools: list[Json], flags: dict[str, bool]) -> str:
        """What the template refuses is tried again as text alone, in strict turns."""
        guided = self._with_guide(messages, tools) if tools else messages
        messages, tools = (messages, tools) if self.has_native_tools else (guided, [])
        try:
            known = self._in_known_roles([self._with_calls_as_text(m) for m in messages])
            return self._chat.render(known, tools or None, self._now, **flags)
        except ValueError:
            plain = [self._with_calls_as_text(message, always=True) for message in guided]
            turns = _from_the_user(self._in_known_roles(plain, strictly=True))
            return self._chat.render(turns, None, self._now, **flags)

    def _with_calls_as_text(self, message: Json, always: bool = False) -> Json:
        calls = message.get("tool_calls", [])
        is_written = self._writes_several if calls[1:] else self._writes_one
        if not calls or (is_written and not always):
            return message
        uses = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        content = "\n".join(filter(None, [message["content"], self.tool_format.write(uses)]))
        return {k: v for k, v in message.items() if k != "tool_calls"} | {"content": content}

    def _with_guide(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        guide = f"You can use these tools:\n{listing}\nTo use one, reply in this form:\n"
        guide += self.tool_format.example
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{guide}"}, *rest]
        return [{"role": "system", "content": guide}, *messages]

    def _in_known_roles(self, messages: list[Json], strictly: bool = False) -> list[Json]:
        """A message that the template would refuse or drop is given to a role that it knows."""
        leading = next((at for at, m in enumerate(messages) if m["role"] != "system"), None)
        takes_leading = self._takes_lone_system if leading is None else self._takes_first_system
        takes_later = self._takes_later_system and not strictly

        def role_of(at: int) -> str:
            role: str = messages[at]["role"]
            if role == "system":
                leads = leading is None or at < leading
                return role if (takes_leading if leads else takes_later) else "user"
            return "user" if role == "tool" and (strictly or not self.has_native_tools) else role

        known: list[Json] = []
        for role, places in groupby(range(len(messages)), role_of):
            run = [messages[at] for at in places]
            takes_repeats = {"system": takes_later, "tool": True}.get(role, self._takes_repeats)
            is_moved = any(message["role"] != role for message in run)
            # Many templates insist that user and assistant take turns.
            if is_moved or (run[1:] and (strictly or not takes_repeats)):
                run = [_as_one(role, run)]
            known += run
        return known


def _as_one(role: str, messages: list[Json]) -> Json:
    texts = []
    for message in filter(lambda m: m["content"] or m["role"] == "tool", messages):
        if message["role"] == "tool":
            texts += ["\n", f"<tool_response>\n{message['content']}\n</tool_response>"]
        else:
            texts += ["\n\n", message["content"]]
    thoughts = filter(None, (message.get("reasoning_content") for message in messages))
    others = {
        "reasoning_content": "\n\n".join(thoughts),
        "tool_calls": [call for message in messages for call in message.get("tool_calls", [])],
    }
    return {"role": role, "content": "".join(texts[1:])} | {k: v for k, v in others.items() if v}


def _from_the_user(turns: list[Json]) -> list[Json]:
    """With an empty first turn, where the assistant began with a greeting."""
    start = int(turns[0]["role"] == "system")
    if [turn["role"] for turn in turns[start : start + 1]] == ["user"]:
        return turns
    return [*turns[:start], {"role": "user", "content": ""}, *turns[start:]]


def _for_template(message: Json) -> Json:
    """Templates know no `developer`, and want a call's arguments as an object."""
    content = message["content"] or ""
    if not isinstance(content, str):
        kinds = ", ".join(sorted({str(part.get("type")) for part in content} - {"text"}))
        raise Refused(f"This model reads only text, not {kinds}.", "messages")
    role = "system" if message["role"] == "developer" else message["role"]
    calls = [
        call
        | {
            "function": call["function"]
            | {"arguments": parsed_arguments(call["function"]["arguments"])}
        }
        for call in message.get("tool_calls", [])
    ]
    return message | {"role": role, "content": content} | ({"tool_calls": calls} if calls else {})


def parsed_arguments(arguments: str) -> Any:
    try:
        parsed = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments
    return arguments if nests_too_deeply(parsed) else parsed


def _native_format(chat: ChatFormat) -> str | None:
    """The format that the template writes or teaches, if it shows tools and their results too."""
    text = _try_calls(chat, 1)
    if "Sounds the depth." not in text or "Nine in all." not in text:
        return None
    written = (name for name, form in TOOL_FORMATS.items() if _writes_calls(chat, form, 1))
    is_taught = _squeezed(TOOL_FORMATS["hermes"].opening(None)) in _squeezed(text)
    return next(written, "hermes" if is_taught else None)


def _writes_calls(chat: ChatFormat, form: ToolFormat, count: int) -> bool:
    text = _squeezed(_try_calls(chat, count))
    return all(_squeezed(form.write([use])) in text for use in _PROBE_USES[:count])


def _try_calls(chat: ChatFormat, count: int) -> str:
    calls = [
        tool_call(f"probe000{at}", name, json.dumps(arguments))
        for at, (name, arguments) in enumerate(_PROBE_USES[:count])
    ]
    asking = _for_template({"role": "assistant", "content": None, "tool_calls": calls})
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "Nine in all."} for c in calls]
    return _try(chat, [_QUESTION, asking, *results], [_PROBE_TOOL])


def _try(chat: ChatFormat, messages: list[Json], tools: list[Json] | None = None) -> str:
    try:
        return chat.render(messages, tools)
    except ValueError:
        return ""


def _squeezed(text: str) -> str:
    return "".join(text.split())
