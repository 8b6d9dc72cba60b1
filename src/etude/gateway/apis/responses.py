"""OpenAI's Responses API, /v1/responses, for text and function calls. It keeps no state."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from etude.chat import openai_format
from etude.chat.openai_format import FunctionSpec, Many, NamedFunction, OpenAIMessage, OpenAIObject
from etude.gateway.apis import base
from etude.schema.messages import AssistantMessage
from etude.schema.queries import Query, Reply, merged, tool_call
from etude.schema.records import Json
from etude.utils.http import ApiError, unsupported

_LOGPROBS = "message.output_text.logprobs"
_UNKNOWN_ITEM = "an item is a message, function_call, function_call_output or reasoning"
_SEND_ALL = "Send the whole conversation as `input`."
# An endpoint is asked through its chat API, which has nothing like these.
_STATE = ("previous_response_id", "conversation")
_NOT_IN_CHAT = ("background", "context_management", "max_tool_calls", "prompt", "truncation")
# These describe an item, and are no part of the message that it stands for.
_ITEM_KEYS = ("id", "type", "status", "phase")
_REASONING_KEYS = ("effort", "summary", "generate_summary")
_THOUGHT_KEYS = {"role", "content", "reasoning_content"}
_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p"}
_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}
_CUT_BY = {"length": "max_output_tokens", "content_filter": "content_filter"}


class _FunctionCall(OpenAIObject):
    call_id: str
    name: str
    arguments: str


class _FunctionOutput(OpenAIObject):
    call_id: str
    output: str | Many[Json]


class _Thought(OpenAIObject):
    text: str


class _Reasoning(OpenAIObject):
    content: Many[_Thought] = []
    summary: Many[_Thought] = []


class _Tool(FunctionSpec):
    type: Literal["function"]


class _ToolChoice(NamedFunction):
    type: Literal["function"]


def _kind(item: Any) -> str | None:
    return str(item.get("type") or "message") if isinstance(item, dict) else None


_Item = Annotated[
    Annotated[OpenAIMessage, Tag("message")]
    | Annotated[_FunctionCall, Tag("function_call")]
    | Annotated[_FunctionOutput, Tag("function_call_output")]
    | Annotated[_Reasoning, Tag("reasoning")],
    Discriminator(_kind, custom_error_type="unknown_item", custom_error_message=_UNKNOWN_ITEM),
]


class ResponseRequest(base.ApiRequest):
    """A request to the Responses API."""

    neutral: ClassVar[Json] = {
        "background": False,
        "truncation": "disabled",
        "text": {"format": {"type": "text"}, "verbosity": "medium"},
    }

    input: str | Annotated[Many[_Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: base.Tokens | None = None
    include: Many[str] = []
    top_logprobs: base.Alternatives = 0
    tools: Many[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def queries(self) -> list[Query]:
        messages = self._messages()
        passed_on = self._chat_parameters() | {"messages": [m.whole() for m in messages]}
        if self.tools:
            passed_on["tools"] = [tool.whole_tool() for tool in self.tools]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        query = self._query(
            passed_on,
            messages=[message.typed() for message in messages],
            max_tokens=self.max_output_tokens,
            top_logprobs=self.top_logprobs or (0 if _LOGPROBS in self.include else None),
            **openai_format.tool_settings([*self.tools], choice, parallel),
        )
        return [query]

    def writer(self, model: str) -> "_Writer":
        return _Writer(self, model)

    def _chat_parameters(self) -> Json:
        """The parameters that only an endpoint can honour, as its chat API spells them."""
        others = self.others
        parameters = {name: value for name, value in self.extras.items() if name in others}
        for name in parameters.keys() & (*_STATE, *_NOT_IN_CHAT):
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

    def _messages(self) -> list[OpenAIMessage]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            messages.append({"role": "user", "content": self.input})
        else:
            for item in self.input:
                _add(messages, item)
        return [base.parse(OpenAIMessage, message) for message in messages]


def _add(messages: list[Json], item: _Item) -> None:
    """Adds an item. One reply's reasoning, text and calls become one message again."""
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    if isinstance(item, _FunctionOutput):
        result = {"role": "tool", "content": item.output, "tool_call_id": item.call_id}
        messages.append(_less_item_keys(item.extras) | result)
    elif isinstance(item, _Reasoning):
        if text := "\n".join(thought.text for thought in item.content or item.summary):
            messages.append({"role": "assistant", "content": "", "reasoning_content": text})
    elif isinstance(item, _FunctionCall):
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


class _Writer(base.ReplyWriter[ResponseRequest]):
    def __init__(self, request: ResponseRequest, model: str) -> None:
        super().__init__(request, "resp_", model)
        self._echoed = request.model_dump(include=_ECHOED | {"tools", "tool_choice"})
        self._numbers = itertools.count()
        self._opened: list[str] = []  # the kinds of the text items that the stream has begun
        self._closed = 0
        self._reasoning = ""

    def whole(self, replies: list[Reply]) -> Json:
        [reply] = replies
        cut_by = _CUT_BY.get(reply.finish_reason)
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        status, why = ("incomplete", {"reason": cut_by}) if cut_by else ("completed", None)
        items = self._items(reply)
        response = self._response(status, output=items, usage=usage, incomplete_details=why)
        return merged(reply.extras.get("response", {}), response)

    def begin(self) -> Iterator[str]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def more(self, choice: int, new: AssistantMessage) -> Iterator[str]:
        self._reasoning += new.reasoning
        for kind, text in (("reasoning", new.reasoning), ("message", new.content)):
            if text:
                yield from self._open(kind)
                place = self._place(self._text_item(kind, ""), self._opened.index(kind))
                yield self._event(f"{_PART_TYPES[kind]}.delta", **place, delta=text, logprobs=[])

    def end(self, replies: list[Reply]) -> Iterator[str]:
        response = self.whole(replies)
        for index, item in enumerate(response["output"]):
            if item["type"] == "function_call":
                yield from self._call_events(item, index)
            else:
                yield from self._open(item["type"])
                yield from self._close(item, index)
        yield self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> Iterator[str]:
        problem = {"code": "server_error", "message": str(error)}
        yield self._event("failed", response=self._response("failed", error=problem))

    def _open(self, kind: str) -> Iterator[str]:
        if kind in self._opened:
            return
        if self._opened:
            yield from self._close(self._text_item("reasoning", self._reasoning), 0)
        item, index = self._text_item(kind, ""), len(self._opened)
        self._opened.append(kind)
        begun = item | {"status": "in_progress", "content": []}
        yield self._event("output_item.added", output_index=index, item=begun)
        yield self._event("content_part.added", **self._place(item, index), part=item["content"][0])

    def _close(self, item: Json, index: int) -> Iterator[str]:
        if index < self._closed:
            return
        self._closed += 1
        place, [part] = self._place(item, index), item["content"]
        logprobs = part.get("logprobs", [])
        yield self._event(f"{part['type']}.done", **place, text=part["text"], logprobs=logprobs)
        yield self._event("content_part.done", **place, part=part)
        yield self._event("output_item.done", output_index=index, item=item)

    def _call_events(self, item: Json, index: int) -> Iterator[str]:
        place, arguments = {"item_id": item["id"], "output_index": index}, item["arguments"]
        begun = item | {"status": "in_progress", "arguments": ""}
        yield self._event("output_item.added", output_index=index, item=begun)
        yield self._event("function_call_arguments.delta", **place, delta=arguments)
        done = {**place, "arguments": arguments, "name": item["name"]}
        yield self._event("function_call_arguments.done", **done)
        yield self._event("output_item.done", output_index=index, item=item)

    def _items(self, reply: Reply) -> list[Json]:
        said = reply.message
        items = [self._text_item("reasoning", said.reasoning)] if said.reasoning else []
        extras = {name: value for name, value in reply.extras.get("message", {}).items() if value}
        # A client sends the items back, and with them what the endpoint needs to see again.
        if said.content or extras or not said.tool_calls:
            item = self._text_item("message", said.content, reply.token_details)
            items.append(merged(extras, item))
        return items + list(map(_call_item, reply.tool_calls))

    def _text_item(self, kind: str, text: str, logprobs: list[Json] | None = None) -> Json:
        part: Json = {"type": _PART_TYPES[kind], "text": text}
        item = {"type": kind, "status": "completed", "content": [part]}
        if kind == "reasoning":
            return item | {"id": self.id.replace("resp", "rs"), "summary": []}
        part |= {"annotations": [], "logprobs": logprobs or []}
        return item | {"id": self.id.replace("resp", "msg"), "role": "assistant"}

    def _place(self, item: Json, index: int) -> Json:
        return {"item_id": item["id"], "output_index": index, "content_index": 0}

    def _response(self, status: str, **others: object) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created}
        state: Json = {"model": self.model, "status": status, "output": [], "error": None}
        return {**head, **state, **self._echoed, **others}

    def _event(self, name: str, /, **fields: object) -> str:
        data = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{name}\n{base.event(data)}"


def _call_item(call: Json) -> Json:
    function = call["function"]
    own = {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"]}
    own |= {"status": "completed", **{name: function[name] for name in ("name", "arguments")}}
    unknown = {name: value for name, value in function.items() if name not in own}
    extras = {name: value for name, value in call.items() if name != "function"}
    return merged(extras | ({"function": unknown} if unknown else {}), own)
