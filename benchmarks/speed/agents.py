"""The agents of the benchmark's works."""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import rewards

import etude
from etude.agents.calculator import INSTRUCTIONS
from etude.agents.client import ask, connect


def prompt(work: str, task: dict[str, Any]) -> list[Any]:
    return [
        *(INSTRUCTIONS if work == "short" else []),
        {"role": "user", "content": task["question"]},
    ]


@etude.rollout
async def short(task: dict[str, Any], llm: etude.LLM) -> float:
    async with connect(llm) as client:
        return rewards.short(await ask(client, llm, prompt("short", task)), task["answer"])


@etude.rollout
async def long(task: dict[str, Any], llm: etude.LLM) -> float:
    async with connect(llm) as client:
        return rewards.long(await ask(client, llm, prompt("long", task)), task["answer"])


def topics(split: str, seed: int) -> Iterator[dict[str, str]]:
    return ({"question": f"{split} {number}"} for number in itertools.count())


@dataclass
class Chatter:
    """For the tiny model, to which a digit is a token. Its rewards do not tie."""

    turns: int
    tokens: int

    async def training_rollout(self, task: dict[str, Any], llm: etude.LLM) -> float:
        rng, messages = Random(task["question"]), []
        async with connect(llm) as client:
            for _ in range(self.turns):
                said = "".join(rng.choices("0123", k=self.tokens))
                messages.append({"role": "user", "content": said})
                messages.append({"role": "assistant", "content": await ask(client, llm, messages)})
        return zlib.crc32(str(messages).encode()) / 2**32
