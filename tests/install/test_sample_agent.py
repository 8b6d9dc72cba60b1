"""The sample agent stands alone, so it is checked against the calculator that it follows."""

import ast
import asyncio
from pathlib import Path

import pytest

import etude
from etude.agents import calculator
from etude.cli.sample import sample_agent
from etude.gateway.routes import add_serving_routes
from etude.utils.http import address_of, listening, new_app, serving
from tests.support.scripted import ScriptedSampler, scripted

TASK = {"question": "What is 312 shared among 12?", "answer": 26}


def play(agent, replies, monkeypatch):
    """Its result, and the prompts that the model saw."""
    prompts, submit = [], ScriptedSampler.submit
    add_serving_routes(app := new_app(), scripted(*replies), None)
    with monkeypatch.context() as patch, listening() as listener, serving(app, listener):
        patch.setattr(ScriptedSampler, "submit", lambda *a: prompts.append(a[1]) or submit(*a))
        llm = etude.LLM(f"{address_of(listener)}/v1", "policy", "none")
        return asyncio.run(agent(TASK, llm)), prompts


@pytest.mark.parametrize(
    ("replies", "reward", "calls"),
    [
        (["calc(312/12)", "Answer: 26"], 1, 2),
        ([" calc(312 / 12)\n", "Answer: 26.0."], 1, 2),
        (["calc(12/312)", "Answer: 0.0385"], 0, 2),
        (["calc(312-12)", "Answer: 300"], 0, 2),
        (["calc(312/12)", "Answer: 25 Answer: 26"], 0, 2),
        (["calc(312/12)", ""], 0, 2),
        (["calc(312/0)"], 0, 1),
        (["Answer: 26"], 0, 1),
        ([TASK["question"]], 0, 1),
    ],
)
def test_it_prompts_and_rewards_as_the_bundled_calculator_does(monkeypatch, replies, reward, calls):
    result, prompts = play(sample_agent.solve, replies, monkeypatch)
    assert (result["reward"], len(prompts)) == (reward, calls)
    assert (result, prompts) == play(calculator.solve, replies, monkeypatch)


def test_it_uses_only_public_names():
    source = Path(sample_agent.__file__).read_text()
    used = {
        node.attr
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "etude"
    }
    assert {"rollout"} <= used <= {*etude.__all__}
    assert "from etude" not in source
