"""A task that rewards any digit, with markup in every text, and a few tasks that want none."""

import itertools
import json

import etude
from etude.agents.client import ask, connect

MARKUP = (
    "</pre></details></svg></style><script>document.title='ran'</script>"
    "<img src=pixel.png onerror=alert(1)><link rel=stylesheet href=sheet.css>{{7*7}}&amp;"
)
# The tiny model's tokenizer drops capitals, so this costs it no context.
LONG_PROMPT = "FIRST" + "WORDS" * 1000 + "LAST"
CONTRARY = {"val": (0, 5), "test": (0, 20)}  # too few to be a slice
METRIC = "<b>digits</b>"
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
HELPER_SAYS = (
    f"helper {MARKUP}\n<tool_call>\n"
    + json.dumps({"name": "look_up", "arguments": {"query": "<svg onload=alert(2)>"}})
    + "\n</tool_call>"
)


def generate(split, seed):
    for number in itertools.count():
        yield {
            "question": f"{split} {number} {MARKUP.upper()}",
            "<i>is_contrary</i>": number in CONTRARY.get(split, ()),
        }


async def solve(task, llm, helper):
    messages = [
        {"role": "system", "content": LONG_PROMPT},
        {"role": "user", "content": task["question"]},
    ]
    async with connect(llm) as client:
        reply = await ask(client, llm, messages)
    if not task["question"].startswith("train"):
        await consult(helper)
    is_contrary = task["<i>is_contrary</i>"]
    if is_contrary and reply.isdigit():
        raise etude.PolicyFailure(f"error {MARKUP}\x1b[2J")
    return {"reward": float(is_contrary or reply.isdigit()), METRIC: float(reply.isdigit())}


async def consult(helper):
    messages = [{"role": "user", "content": "look it up"}]
    async with connect(helper) as client:
        create = client.chat.completions.create
        said = (await create(model="m", messages=messages, tools=TOOLS)).choices[0].message
        result = {
            "role": "tool",
            "tool_call_id": said.tool_calls[0].id,
            "content": f"tool {MARKUP}",
        }
        with etude.trace("<u>look_up</u>"):
            messages += [said.model_dump(), result]
        await create(model="m", messages=messages, tools=TOOLS, max_tokens=1)
