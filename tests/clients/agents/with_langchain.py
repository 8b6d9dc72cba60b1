from typing import Literal

import pydantic
from langchain.agents import create_agent
from langchain.chat_models import init_chat_model


class Route(pydantic.BaseModel):
    intent: Literal["card", "refund"]
    urgent: bool


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


model = init_chat_model("openai:gpt-4o-mini", temperature=0)
calculator, router = create_agent(model, [multiply]), model.with_structured_output(Route)


def use_tool(text, stream):
    state = {"messages": [{"role": "user", "content": text}]}
    if not stream:
        return calculator.invoke(state)["messages"][-1].text
    *_, (_, state) = calculator.stream(state, stream_mode=["messages", "values"])
    return state["messages"][-1].text


def route(text, stream):
    return [*router.stream(text)][-1] if stream else router.invoke(text)
