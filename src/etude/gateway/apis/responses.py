"""/v1/responses, for text and function calls. It keeps no state between requests."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from etude.chat.messages import (
    Function,
    Many,
    Message,
    Named,
    Part,
    tool_settings,
)
from etude.gateway.apis import base
from etude.gateway.apis.responses_writer import ResponseWriter
from etude.schema.queries import Query, merged, tool_call
from etude.schema.records import Json
from etude.utils.http import ApiError, unsupported

_LOGPROBS = "message.output_text.logprobs"
_SEND_ALL = "Send the whole conversation as `input`."
# An endpoint is asked through its chat API, which has nothing like these.
_STATE = ("previous_response_id", "conversation")
_NOT_IN_CHAT = (
    *_STATE,
    "background",
    "context_management",
    "max_tool_calls",
    "prompt",
    "truncation",
)
# These describe an item, and are no part of the message that it stands for.
_ITEM_KEYS = ("id", "type", "status", "phase")
_REASONING_KEYS = ("effort", "summary", "generate_summary")
_THOUGHT_KEYS = {"role", "content", "reasoning_content"}


class FunctionCall(Part):
    call_id: str
    name: str
    arguments: str


class FunctionOutput(Part):
    call_id: str
    output: str | Many[Json]


class Thought(Part):
    text: str


class Reasoning(Part):
    content: Many[Thought] = []
    summary: Many[Thought] = []


class Tool(Function):
    type: Literal["function"]


class ToolChoice(Named):
    type: Literal["function"]


def _kind(item: Any) -> str | None:
    return str(item.get("type") or "message") if isinstance(item, dict) else None


Item = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[FunctionOutput, Tag("function_call_output")]
    | Annotated[Reasoning, Tag("reasoning")],
    Discriminator(
        _kind,
        custom_error_type="unknown_item",
        custom_error_message="an item is a message, function_call, function_call_output or "
        "reasoning",
    ),
]


class ResponseRequest(base.ApiRequest):
    neutral: ClassVar[Json] = {
        "background": False,
        "truncation": "disabled",
        "text": {"format": {"type": "text"}, "verbosity": "medium"},
    }

    input: str | Annotated[Many[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: base.Tokens | None = None
    include: Many[str] = []
    top_logprobs: base.Alternatives = 0
    tools: Many[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def queries(self) -> list[Query]:
        messages = self._messages()
        passed_on = self._chat_parameters() | {"messages": [m.whole() for m in messages]}
        if self.tools:
            passed_on["tools"] = [tool.whole_tool() for tool in self.tools]
        query = self._query(
            passed_on,
            messages=[message.plain() for message in messages],
            max_tokens=self.max_output_tokens,
            top_logprobs=self.top_logprobs
            if self.top_logprobs or _LOGPROBS in self.include
            else None,
            **tool_settings([*self.tools], self.tool_choice, self.parallel_tool_calls),
        )
        return [query]

    def writer(self, model: str) -> base.Writer:
        echoed = {
            "instructions",
            "max_output_tokens",
            "parallel_tool_calls",
            "temperature",
            "top_p",
        }
        return ResponseWriter(model, self.model_dump(include=echoed | {"tools", "tool_choice"}))

    def _chat_parameters(self) -> Json:
        """Those that only an endpoint can honour, as its chat API spells them."""
        others = self.others
        parameters = {name: value for name, value in self.extras.items() if name in others}
        for name in parameters.keys() & _NOT_IN_CHAT:
            raise unsupported(name, _SEND_ALL if name in _STATE else "")
        reasoning, text = parameters.pop("reasoning", {}), parameters.pop("text", {})
        if not isinstance(reasoning, dict) or not isinstance(text, dict):
            raise ApiError(400, "invalid_value", "`reasoning` and `text` must be objects.")
        if isinstance(form := text.get("format"), dict) and form.get("type") == "json_schema":
            schema = {name: value for name, value in form.items() if name != "type"}
            form = {"type": "json_schema", "json_schema": schema}
        renamed = {
            "reasoning_effort": reasoning.get("effort"),
            "verbosity": text.get("verbosity"),
            "response_format": form,
            "reasoning": {k: v for k, v in reasoning.items() if k not in _REASONING_KEYS} or None,
        }
        return parameters | {name: value for name, value in renamed.items() if value is not None}

    def _messages(self) -> list[Message]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            messages.append({"role": "user", "content": self.input})
        else:
            for item in self.input:
                _add(messages, item)
        return [base.parse(Message, message) for message in messages]


def _add(messages: list[Json], item: Message | FunctionCall | FunctionOutput | Reasoning) -> None:
    """The items of one reply, which are reasoning, text and calls, become one message again."""
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    if isinstance(item, FunctionOutput):
        result = {"role": "tool", "content": item.output, "tool_call_id": item.call_id}
        messages.append(_less_item_keys(item.extras) | result)
    elif isinstance(item, Reasoning):
        if text := "\n".join(thought.text for thought in item.content or item.summary):
            messages.append({"role": "assistant", "content": "", "reasoning_content": text})
    elif isinstance(item, FunctionCall):
        if last is None:
            messages.append(last := {"role": "assistant", "content": ""})
        call = tool_call(item.call_id, item.name, item.arguments)
        last.setdefault("tool_calls", []).append(merged(_less_item_keys(item.extras), call))
    elif item.role == "assistant" and last and last.keys() == _THOUGHT_KEYS and not last["content"]:
        last |= _less_item_keys(item.whole())
    else:
        messages.append(_less_item_keys(item.whole()))


def _less_item_keys(item: Json) -> Json:
    return {name: value for name, value in item.items() if name not in _ITEM_KEYS}
