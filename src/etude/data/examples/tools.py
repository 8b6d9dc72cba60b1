"""Tools and calls of them, as OpenAI, Anthropic, Gemini, Bedrock, MCP and LangChain write them."""

import json
from typing import Any

from etude.chat.messages import Function
from etude.data.examples.fields import Fields, as_fields, as_list, parsed, problem
from etude.schema.queries import tool_call
from etude.schema.records import Json

_SCHEMA_NAMES = ("parameters", "input_schema", "parameters_json_schema")
# Keywords of a JSON schema whose values are data, and so may be null.
_LITERALS = ("default", "const", "enum", "examples")


def read_tools(given: Any, name: str) -> list[Json]:
    try:
        return [tool for item in as_list(given, name) for tool in _tools(item)]
    except ValueError as error:
        raise ValueError(f"`{name}`: {problem(error)}") from None


def read_call(given: Any) -> Json:
    outer = as_fields(given, '{"name": ..., "arguments": ...}')
    call_id = outer.take("call_id", "tool_use_id", "id") or ""
    outer.take("status")
    call = _inside(outer, "function")
    name, arguments = call.take("name"), call.take("arguments", "args", "input", "parameters")
    call.finish()
    if not isinstance(name, str):
        raise ValueError("a call needs its tool's `name`")
    if (found := parsed(arguments)) is None:
        arguments = "{}"
    elif not isinstance(found, dict | str):
        raise ValueError(f"the `arguments` of {name} must be an object")
    elif not _is_json(arguments):
        # Text that is no JSON at all is a malformed call, which a rejected reply may well have.
        arguments = found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)
    return tool_call(str(call_id), name, arguments)


def _tools(given: Any) -> list[Json]:
    outer = as_fields(given, '{"name": ..., "parameters": ...}')
    if group := outer.find("function_declarations", "tools"):
        members = as_list(outer.left.pop(group), group)
        outer.finish()
        return [tool for member in members for tool in _tools(member)]
    if (kind := outer.take("type")) not in (None, "function", "custom"):
        raise ValueError(f"a tool of the type {kind} is no function")
    tool = _inside(outer, "function", "tool_spec")
    schema = parsed(tool.take(*_SCHEMA_NAMES))
    if isinstance(schema, dict) and schema.keys() == {"json"}:
        schema = parsed(schema["json"])
    known = {name: tool.take(name) for name in ("name", "description", "strict")}
    tool.finish()
    known["parameters"] = _schema(schema)
    # The gateway shows the model these even when they are empty.
    empty = {k: v for k, v in [("description", ""), ("parameters", {})] if tool.given.get(k) == v}
    return [Function.model_validate(known | empty).tool()]


def _inside(outer: Fields, *wrappers: str) -> Fields:
    if (inner := outer.take(*wrappers)) is None:
        return outer
    outer.finish()
    return as_fields(inner, '{"name": ...}')


def _schema(value: Any, *, are_names: bool = False) -> Any:
    """Without the nulls that a pass through Arrow left: no schema has a null property or type."""
    if isinstance(value, list):
        return [_schema(item) for item in value]
    if not isinstance(value, dict):
        return value
    literals = () if are_names else _LITERALS
    return {
        key: item if key in literals else _schema(item, are_names=key == "properties")
        for key, item in value.items()
        if item is not None or key in literals[:2]
    }


def _is_json(text: object) -> bool:
    try:
        return isinstance(text, str) and isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
