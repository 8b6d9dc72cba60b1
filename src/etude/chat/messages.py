"""Messages and tools as clients send them, brought to the one form that is recorded."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from etude.schema.errors import suggest
from etude.schema.queries import merged, tool_call
from etude.schema.records import Json
from etude.utils.http import ApiError

TEMPLATE_OPTIONS = "chat_template_kwargs"
Item = TypeVar("Item")
# A million wrong items must not make a million errors.
Many = Annotated[list[Item], Field(fail_fast=True)]
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_PART_KEYS = {"type", "text", "refusal", "annotations", "logprobs"}


class Part(BaseModel):
    """A part of a request, in which null means the same as nothing."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        is_object = isinstance(values, dict)
        return {k: v for k, v in values.items() if v is not None} if is_object else values

    @property
    def extras(self) -> Json:
        """The fields that Etude does not know."""
        return self.model_extra or {}


class FunctionCall(Part):
    name: str
    arguments: str = "{}"


class ToolCall(Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall

    def plain(self) -> Json:
        return tool_call(self.id, self.function.name, self.function.arguments)

    def whole(self) -> Json:
        # `index` is a call's place in a stream.
        extras = {name: value for name, value in self.extras.items() if name != "index"}
        return merged(extras | {"function": self.function.extras}, self.plain())


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Json] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Many[ToolCall] = []
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _say_something(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs its content")
        if "function_call" in self.extras:
            raise ValueError("function_call is obsolete; use tool_calls")
        return self

    def plain(self) -> Json:
        """A reply that the agent sends back comes out as it was recorded."""
        content = joined(self.content or "")
        message: Json = {"role": self.role, "content": content}
        for name in ("name", "tool_call_id", "reasoning_content"):
            if value := getattr(self, name):
                message[name] = value
        if self.tool_calls:
            calls = [call.plain() for call in self.tool_calls]
            message |= {"content": content or None, "tool_calls": calls}
        return message

    def whole(self) -> Json:
        """With the fields that only an endpoint knows, such as a signature or a cache's mark."""
        message = self.plain() | self.extras
        if self.reasoning_content is not None:
            message["reasoning_content"] = self.reasoning_content
            if self.reasoning_content == self.extras.get("reasoning"):
                del message["reasoning_content"]  # the gateway's copy of the endpoint's own field
        if self.tool_calls:
            message["tool_calls"] = [call.whole() for call in self.tool_calls]
        parts = self.content if isinstance(self.content, list) else []
        if any(v is not None and k not in _PART_KEYS for part in parts for k, v in part.items()):
            message["content"] = list(map(_chat_part, parts))
        return message


def _chat_part(part: Json) -> Json:
    return part | {"type": "text"} if part.get("type") in ("input_text", "output_text") else part


class Function(Part):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def tool(self) -> Json:
        known = self.model_dump(include=set(Function.model_fields), exclude_none=True)
        return {"type": "function", "function": known}

    def whole_tool(self) -> Json:
        return merged({"function": self.extras}, self.tool())


class Named(Part):
    name: str


def joined(content: str | list[Json]) -> str | list[Json]:
    """Parts that are all text become one text. Others stay, for an endpoint that reads them."""
    if isinstance(content, str):
        return content
    texts = [part.get(_TEXT_KEYS.get(str(part.get("type")), "")) for part in content]
    return "\n".join(map(str, texts)) if all(isinstance(t, str) for t in texts) else content


def tool_settings(functions: list[Function], choice: str | Named, parallel: bool) -> Json:
    """The fields of a query that concern tools."""
    names = [function.name for function in functions]
    name = choice.name if isinstance(choice, Named) else None
    if name is not None and name not in names:
        message = (
            f"tool_choice names '{name}', which is not among the tools. {suggest(name, names)}"
        )
        raise ApiError(400, "invalid_value", message, "tool_choice")
    if choice == "required" and not names:
        raise ApiError(400, "invalid_value", "tool_choice needs some tools.", "tool_choice")
    return {
        "tools": [function.tool() for function in functions],
        "tool_choice": choice if name is None else "required",
        "tool_name": name,
        "parallel_tool_calls": parallel,
    }
