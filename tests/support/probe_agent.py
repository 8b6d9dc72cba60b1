"""A task whose best answer is known: "7". Projects under test get a copy of this file."""

import itertools
import os
import signal
from pathlib import Path

import etude
from etude.agents.client import ask, connect


def generate(split, seed):
    return ({"question": f"{split} {number}"} for number in itertools.count())


@etude.rollout
async def solve(task, llm):
    if os.environ.get("PROBE_OUTAGE") and task["question"].endswith(("1", "2", "3")):
        raise ConnectionError("the judge is down")
    async with connect(llm) as client:
        reply = await ask(client, llm, [{"role": "user", "content": task["question"]}])
    if journal := os.environ.get("PROBE_JOURNAL"):
        note_finish(Path(journal), llm)
    # Credit for any digit gives even a small group some signal.
    return 1.0 if reply == "7" else 0.2 * reply.isdigit()


async def solve_exactly(task, llm):
    return float(await solve(task, llm) == 1)


def note_finish(journal, llm):
    """Lists each rollout that reaches its end, or dies in place of the one that it is told to."""
    journal.touch()
    if len(journal.read_text().split()) == int(os.environ.get("PROBE_KILL_AT", -1)):
        os.kill(os.getpid(), signal.SIGKILL)
    with journal.open("a") as file:
        print(llm.base_url.split("/")[4], file=file)
