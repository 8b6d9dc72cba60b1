from typing import Literal

import pydantic
from pydantic_ai import Agent


class Route(pydantic.BaseModel):
    intent: Literal["card", "refund"]
    urgent: bool


calculator = Agent("openai:gpt-4o-mini", model_settings={"temperature": 0})
router = Agent("openai:gpt-4o-mini", output_type=Route, model_settings={"temperature": 0})


@calculator.tool_plain
def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


async def run(agent, text, stream):
    if not stream:
        return (await agent.run(text)).output
    # `run_stream` would take the words before a tool's call for the answer.
    async with agent.run_stream_events(text) as events:
        *_, last = [event async for event in events]
    return last.result.output


async def use_tool(text, stream):
    return await run(calculator, text, stream)


async def route(text, stream):
    return await run(router, text, stream)
