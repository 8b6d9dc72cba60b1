from typing import Literal

import anthropic
import pydantic

client = anthropic.Anthropic()
REQUEST = {"model": "claude-haiku-4-5", "max_tokens": 1024, "extra_body": {"temperature": 0}}


class Route(pydantic.BaseModel):
    intent: Literal["card", "refund"]
    urgent: bool


@anthropic.beta_tool
def multiply(a: int, b: int) -> str:
    """Multiply two numbers."""
    return str(a * b)


def use_tool(text, stream):
    messages = [{"role": "user", "content": text}]
    runner = client.beta.messages.tool_runner(
        messages=messages, tools=[multiply], stream=stream, **REQUEST
    )
    return runner.until_done().content[0].text


def route(text, stream):
    request = {"messages": [{"role": "user", "content": text}], "output_format": Route, **REQUEST}
    if not stream:
        return client.messages.parse(**request).parsed_output
    with client.messages.stream(**request) as events:
        return events.get_final_message().parsed_output
