import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace as otel

import etude
from etude.schema.errors import InvalidValue
from tests.support.stage import chat, run_agent

OWN_PROVIDER = """
import etude
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(exported := InMemorySpanExporter()))

def agent():
    with trace.get_tracer("mine").start_as_current_span("search"):
        return 1

print(etude.Runner(agent).step({}).spans[0].name, exported.get_finished_spans()[0].name)
"""


@etude.trace
def look_up():
    raise KeyError("nothing")


@etude.trace("pause", unit="s")
async def pause():
    await asyncio.sleep(0.01)


@pytest.mark.parametrize("processes", [0, 1])
def test_spans_nest_and_stay_with_their_own_rollout(staged, processes):
    async def agent(task):
        with etude.trace("plan", task=task) as span:
            await pause()
            with pytest.raises(KeyError):
                await asyncio.to_thread(look_up)
            span.set_attribute("n", task["n"])
        return 1.0

    for n, found in enumerate(run_agent(staged, agent, 5, processes=processes)):
        paused, looked, plan, final = found.spans
        assert [span.index for span in found.spans] == [0, 1, 2, 3]
        assert (paused.name, paused.attributes) == ("pause", {"unit": "s"})
        assert (looked.name, looked.attributes) == ("look_up", {"error": "KeyError: 'nothing'"})
        assert plan.attributes == {"task": f'{{"n": {n}}}', "n": n}
        assert paused.parent_id == looked.parent_id == plan.span_id
        assert (final.kind, final.attributes) == ("reward", {"reward": 1.0})


def test_a_thread_that_knows_only_its_parent_span_joins_the_rollout(staged):
    def agent():
        with etude.trace("outer") as outer, ThreadPoolExecutor() as pool:
            context = otel.set_span_in_context(outer)
            pool.submit(lambda: otel.get_tracer("lib").start_span("inner", context).end()).result()

    assert [span.name for span in run_agent(staged, agent)[0].spans] == ["inner", "outer"]


def test_an_agents_own_provider_and_exporter_keep_working(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", OWN_PROVIDER], cwd=tmp_path, text=True)
    assert printed == "search search\n"


def test_step_rewards_go_to_the_last_call_and_count_only_without_a_final_reward(staged):
    def agent(task, llm):
        chat(llm)
        etude.emit_reward(0.25)
        etude.emit_reward(0.25)
        chat(llm)
        chat(llm)
        etude.emit_reward(1)
        return [None, 7.0, float("nan")][task["n"]]

    found = run_agent(staged, agent, 3)
    assert [t.rollout.reward for t in found] == [1.5, 7.0, None]
    assert {tuple(call.step_reward for call in t.calls) for t in found} == {(0.5, None, 1.0)}


def test_a_step_reward_is_never_lost_in_silence(staged):
    def agent():
        with ThreadPoolExecutor() as pool:
            pool.submit(etude.emit_reward, 1).result()

    assert "contextvars.copy_context()" in run_agent(staged, agent)[0].rollout.error
    with pytest.raises(InvalidValue, match=r"\bnan\b"):
        etude.emit_reward(float("nan"))
