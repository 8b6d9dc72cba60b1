"""Tools and calls for the tests of prompts, replies and the gateway."""

import json

from etude.schema.queries import tool_call

HELLO = [{"role": "user", "content": "hello"}]
WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "unit": {"default": None}},
        "required": ["city"],
    },
}
CLOCK = {"name": "clock", "description": "The time.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


def hermes(city="Zürich"):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def llama(city="Zürich"):
    return f'{{"name": "weather", "parameters": {{"city": "{city}"}}}}'


def used(*cities):
    """An assistant's calls, and their results."""
    calls = [tool_call(city, "weather", json.dumps({"city": city})) for city in cities]
    results = [{"role": "tool", "tool_call_id": c, "content": f"Rain in {c}"} for c in cities]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *results]


def uses(calls):
    return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls]
