"""Writes worked conversations of the maths agent as JSONL, to teach a model its tool calls."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from etude.agents import maths
from etude.agents.arithmetic import format_number
from etude.agents.word_problems import generate
from etude.config.compose import compose
from etude.config.layers import Layer
from etude.data.fields import to_task
from etude.data.files import read_file
from etude.data.templates import read_template
from etude.schema.errors import InputError
from etude.schema.queries import tool_call
from etude.schema.resources import PromptTemplate

Worked = tuple[dict, list[str]]  # a task, and the expressions that solve it


def generated(seed: int) -> Iterator[Worked]:
    for task in generate("train", seed):
        small, large = sorted(map(int, re.findall(r"\d+", task["question"])))
        yield task, [f"{large}{task['operation']}{small}"]


def from_gsm8k(path: Path) -> Iterator[Worked]:
    for row in read_file(path):
        task = to_task(row, {}, {"question": "text", "answer": "any"}).fields
        yield task, re.findall(r"<<([^=<>]+)=[^<>]*>>", str(task["answer"]))


def demonstrate(task: dict, steps: list[str], prompt: PromptTemplate) -> dict | None:
    """None unless the steps fit the agent's turns, and the last one gives the answer."""
    tool, answer = maths.CALCULATOR, format_number(maths.expected_answer(task))
    try:
        results = [tool.function(step) for step in steps]
    except ValueError:
        return None
    if results[-1:] != [answer] or len(steps) >= maths.MAX_TURNS:
        return None
    messages = maths.opening(task, prompt)
    for number, (step, result) in enumerate(zip(steps, results, strict=True), 1):
        call = tool_call(f"call_{number}", tool.name, json.dumps({tool.parameter: step}))
        messages += [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]
    messages.append({"role": "assistant", "content": f"Answer: {answer}"})
    return {"messages": messages, "tools": [tool.schema]}


def preset_prompt() -> PromptTemplate:
    params = Layer("--prompt", {"task": "maths", "versions": {"v1": {"from": "v0"}}}, {})
    return read_template(compose(Path(), params).settings.resources["prompt"], Path())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many conversations to print")
    parser.add_argument("--gsm8k", type=Path, metavar="FILE", help="in place of the generator")
    parser.add_argument("--seed", type=int, default=0, help="the generator's")
    parser.add_argument("--prompt", help="in place of the one in conf/task/maths.yaml")
    options = parser.parse_args()
    if options.count < 1:
        parser.error("count must be at least 1")
    try:
        prompt = PromptTemplate(options.prompt) if options.prompt else preset_prompt()
        worked = from_gsm8k(options.gsm8k) if options.gsm8k else generated(options.seed)
        usable = filter(None, (demonstrate(task, steps, prompt) for task, steps in worked))
        conversations = list(islice(usable, options.count))
    except InputError as error:
        parser.error(str(error))
    if len(conversations) < options.count:
        parser.error(f"{options.gsm8k} has only {len(conversations)} tasks with usable steps")
    sys.stdout.writelines(json.dumps(conversation) + "\n" for conversation in conversations)


if __name__ == "__main__":
    main()
