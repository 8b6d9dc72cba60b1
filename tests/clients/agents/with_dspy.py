from typing import Literal

import dspy

dspy.configure(lm=dspy.LM("openai/gpt-4o-mini", temperature=0), adapter=dspy.JSONAdapter())


class Route(dspy.Signature):
    """Route a customer's message."""

    text: str = dspy.InputField()
    intent: Literal["card", "refund"] = dspy.OutputField()
    urgent: bool = dspy.OutputField()


class Calculate(dspy.Signature):
    text: str = dspy.InputField()
    tools: list[dspy.Tool] = dspy.InputField()
    calls: dspy.ToolCalls = dspy.OutputField()


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def predict(signature, stream, **inputs):
    if not stream:
        return dspy.Predict(signature)(**inputs)
    *_, last = dspy.streamify(dspy.Predict(signature), async_streaming=False)(**inputs)
    return last


def use_tool(text, stream):
    with dspy.context(adapter=dspy.ChatAdapter(use_native_function_calling=True)):
        asked = predict(Calculate, stream, text=text, tools=[dspy.Tool(multiply)])
    [call] = asked.calls.tool_calls
    return str(call.execute(functions=[dspy.Tool(multiply)]))


def route(text, stream):
    return predict(Route, stream, text=text).toDict()
