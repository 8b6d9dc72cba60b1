"""Messages and tools as clients send them, brought to the one form that is recorded."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from etude.rollouts.gateway.api import Part
from etude.rollouts.http import ApiError
from etude.schema.errors import suggest
from etude.schema.queries import tool_call
from etude.schema.records import Json

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class FunctionCall(Part):
    name: str
    arguments: str = "{}"


class ToolCall(Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] = []
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _say_something(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs its content")
        if "function_call" in (self.model_extra or {}):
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
            calls = [
                tool_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls
            ]
            message |= {"content": content or None, "tool_calls": calls}
        return message


class Function(Part):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _check_strict_schema(self) -> Self:
        if self.strict and self.parameters:
            from jsonschema import Draft202012Validator, SchemaError

            try:
                Draft202012Validator.check_schema(self.parameters)
            except SchemaError as error:
                raise ValueError(f"its parameters are no JSON schema: {error.message}") from None
        return self

    def tool(self) -> Json:
        known = self.model_dump(include=set(Function.model_fields), exclude_none=True)
        return {"type": "function", "function": known}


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
