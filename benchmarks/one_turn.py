"""The one-turn calculator: the reward is for a call that gives the right result."""

from typing import Any

import etude
from etude.agents.calculator import INSTRUCTIONS, ask, connect, is_correct, use_calculator


def prompt(task: dict[str, Any]) -> list[Any]:
    return [*INSTRUCTIONS, {"role": "user", "content": task["question"]}]


@etude.rollout
async def solve(task: dict[str, Any], llm: etude.LLM) -> float:
    async with connect(llm) as client:
        return float(is_correct(use_calculator(await ask(client, llm, prompt(task))), task))
