"""/v1/responses, for text and function calls. It keeps no state between requests."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from etude.rollouts.gateway import api
from etude.rollouts.gateway.conversation import Function, Message, Named, joined, tool_settings
from etude.rollouts.gateway.responses_writer import ResponseWriter
from etude.schema.queries import Query, tool_call
from etude.schema.records import Json

_LOGPROBS = "message.output_text.logprobs"
_SEND_ALL = "Send the whole conversation as `input`."


class FunctionCall(api.Part):
    call_id: str
    name: str
    arguments: str


class FunctionOutput(api.Part):
    call_id: str
    output: str | list[Json]


class Thought(api.Part):
    text: str


class Reasoning(api.Part):
    content: list[Thought] = []
    summary: list[Thought] = []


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


class ResponseRequest(api.ApiRequest):
    neutral: ClassVar[Json] = {
        "background": False,
        "truncation": "disabled",
        "text": {"format": {"type": "text"}, "verbosity": "medium"},
    }

    input: str | Annotated[list[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: api.Tokens | None = None
    include: list[str] = []
    top_logprobs: api.Alternatives = 0
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def queries(self) -> list[Query]:
        query = self._query(
            messages=self._messages(),
            max_tokens=self.max_output_tokens,
            top_logprobs=self.top_logprobs
            if self.top_logprobs or _LOGPROBS in self.include
            else None,
            **tool_settings([*self.tools], self.tool_choice, self.parallel_tool_calls),
        )
        # An endpoint is asked through its chat API, where this one's parameters mean nothing.
        for name in query.others:
            is_state = name in ("previous_response_id", "conversation")
            raise api.unsupported(name, _SEND_ALL if is_state else "")
        return [query]

    def writer(self, model: str) -> api.Writer:
        echoed = {
            "instructions",
            "max_output_tokens",
            "parallel_tool_calls",
            "temperature",
            "top_p",
        }
        return ResponseWriter(model, self.model_dump(include=echoed | {"tools", "tool_choice"}))

    def _messages(self) -> list[Json]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            _add(messages, item)
        return messages


def _add(messages: list[Json], item: Message | FunctionCall | FunctionOutput | Reasoning) -> None:
    """The items of one reply, which are reasoning, text and calls, become one message again."""
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    if isinstance(item, FunctionOutput):
        result = joined(item.output)
        messages.append({"role": "tool", "content": result, "tool_call_id": item.call_id})
    elif isinstance(item, Reasoning):
        if text := "\n".join(thought.text for thought in item.content or item.summary):
            messages.append({"role": "assistant", "content": "", "reasoning_content": text})
    elif isinstance(item, FunctionCall):
        if last is None:
            messages.append(last := {"role": "assistant", "content": ""})
        last["content"] = last["content"] or None
        last.setdefault("tool_calls", []).append(tool_call(item.call_id, item.name, item.arguments))
    elif (
        item.role == "assistant" and last and "reasoning_content" in last and last["content"] == ""
    ):
        last |= item.plain()
    else:
        messages.append(item.plain())
