from typing import Literal

import instructor
import pydantic

by_tool = instructor.from_provider("openai/gpt-4o-mini")
by_schema = instructor.from_provider("openai/gpt-4o-mini", mode=instructor.Mode.JSON_SCHEMA)


class Route(pydantic.BaseModel):
    intent: Literal["card", "refund"]
    urgent: bool


class Multiply(pydantic.BaseModel):
    a: int
    b: int


def extract(client, kind, text, stream):
    request = {"response_model": kind, "messages": [{"role": "user", "content": text}]}
    if not stream:
        return client.create(temperature=0, **request)
    *_, last = client.create_partial(temperature=0, **request)
    return last


def use_tool(text, stream):
    call = extract(by_tool, Multiply, text, stream)
    return str(call.a * call.b)


def route(text, stream):
    return extract(by_schema, Route, text, stream)
