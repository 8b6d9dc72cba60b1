"""The one-turn agents, each named for its work."""

from typing import Any

import rewards

import etude
from etude.agents.calculator import INSTRUCTIONS, ask, connect


def prompt(work: str, task: dict[str, Any]) -> list[Any]:
    return [*(INSTRUCTIONS if work == "short" else []), {"role": "user", "content": task["question"]}]


@etude.rollout
async def short(task: dict[str, Any], llm: etude.LLM) -> float:
    async with connect(llm) as client:
        return rewards.short(await ask(client, llm, prompt("short", task)), task["answer"])


@etude.rollout
async def long(task: dict[str, Any], llm: etude.LLM) -> float:
    async with connect(llm) as client:
        return rewards.long(await ask(client, llm, prompt("long", task)), task["answer"])
