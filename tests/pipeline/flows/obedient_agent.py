"""An agent that is right with any digit, and misbehaves as the file runs/order tells it to."""

import asyncio
import itertools
import os
import signal
import subprocess
from pathlib import Path

import etude
from etude.agents.client import ask, connect

ORDER = Path("runs/order")


def generate(split, seed):
    return ({"question": f"{split} {number}"} for number in itertools.count())


def is_ordered(order):
    return ORDER.exists() and ORDER.read_text() == order


async def solve(task, llm):
    if is_ordered("hang") and not (pids := Path("runs/hanging")).exists():
        tool = subprocess.Popen(["sleep", "600"])
        pids.write_text(f"{os.getpid()} {os.getppid()} {tool.pid}")
    while is_ordered("hang"):
        await asyncio.sleep(0.1)
    if is_ordered("die, then outage"):
        ORDER.write_text("outage")
        os.kill(os.getpid(), signal.SIGKILL)
    if is_ordered("outage"):
        raise ConnectionError("the judge is down")
    async with connect(llm) as client:
        reply = await ask(client, llm, [{"role": "user", "content": task["question"]}])
    return float(reply.isdigit() and not is_ordered("be wrong"))


async def consult(task, llm, referee: etude.LLM):
    """Spends auxiliary tokens, on training tasks only."""
    if task["question"].startswith("train"):
        async with connect(referee) as client:
            messages = [{"role": "user", "content": task["question"]}]
            await client.chat.completions.create(
                model=referee.model, messages=messages, max_tokens=1
            )
    return await solve(task, llm)
