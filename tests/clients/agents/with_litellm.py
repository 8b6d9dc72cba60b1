import json
from typing import Literal

import litellm
import pydantic

NUMBERS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
MULTIPLY = {
    "name": "multiply",
    "description": "Multiply two numbers.",
    "parameters": {"type": "object", "properties": NUMBERS, "required": ["a", "b"]},
}


class Route(pydantic.BaseModel):
    intent: Literal["card", "refund"]
    urgent: bool


def ask(messages, stream, **options):
    reply = litellm.completion("gpt-4o-mini", messages, temperature=0, stream=stream, **options)
    whole = litellm.stream_chunk_builder(list(reply), messages) if stream else reply
    return whole.choices[0].message


def use_tool(text, stream):
    messages = [{"role": "user", "content": text}]
    tools = [{"type": "function", "function": MULTIPLY}]
    while (said := ask(messages, stream, tools=tools)).tool_calls:
        messages.append(said)
        for call in said.tool_calls:
            given = json.loads(call.function.arguments)
            result = {"name": "multiply", "content": str(given["a"] * given["b"])}
            messages.append({"role": "tool", "tool_call_id": call.id, **result})
    return said.content


def route(text, stream):
    said = ask([{"role": "user", "content": text}], stream, response_format=Route)
    return Route.model_validate_json(said.content)
