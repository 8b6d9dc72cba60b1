"""The probe task, with a helper model and a reward that can be made NaN."""

import math
import os
from pathlib import Path

import etude
from etude.agents.client import connect


async def solve(task, llm, helper: etude.LLM):
    replies = []
    for model in (helper, llm):
        async with connect(model) as client:
            options = {"model": model.model, "max_tokens": 1}
            messages = [{"role": "user", "content": task["question"]}]
            reply = await client.chat.completions.create(messages=messages, **options)
            replies.append(reply.choices[0].message.content or "")
    if Path(os.environ["CHAOS"], "nan_reward").exists():
        return math.nan
    return 1.0 if replies[-1] == "7" else 0.2 * replies[-1].isdigit()
