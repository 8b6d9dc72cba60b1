"""A tool loop on the `openai` client."""

import json

from openai import AsyncOpenAI

import etude
from examples.common import INSTRUCTIONS, MAX_TURNS, calculator, score

CALCULATOR = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": calculator.__doc__,
        "parameters": {
            "type": "object",
            "properties": {"expression": {"type": "string"}},
            "required": ["expression"],
        },
    },
}


@etude.rollout
async def solve(task: dict, llm: etude.LLM) -> float:
    messages = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": task["question"]},
    ]
    async with AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        for _ in range(MAX_TURNS):
            completion = await client.chat.completions.create(
                model=llm.model, messages=messages, tools=[CALCULATOR]
            )
            reply = completion.choices[0].message
            if not reply.tool_calls:
                return score(reply.content, task)
            messages.append(reply)
            for call in reply.tool_calls:
                result = calculator(json.loads(call.function.arguments).get("expression", ""))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise etude.PolicyFailure("too many turns")
