"""An agent on the OpenAI Agents SDK, which speaks the Responses API."""

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
from openai import AsyncOpenAI

import etude
from examples.common import INSTRUCTIONS, MAX_TURNS, calculator, score

agent = Agent(name="Solver", instructions=INSTRUCTIONS, tools=[function_tool(calculator)])


@etude.rollout
async def solve(task: dict, llm: etude.LLM) -> float:
    async with AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        config = RunConfig(
            model=OpenAIProvider(openai_client=client).get_model(llm.model),
            tracing_disabled=True,  # or the SDK would upload every rollout to OpenAI
        )
        run = await Runner.run(agent, task["question"], max_turns=MAX_TURNS, run_config=config)
    return score(run.final_output, task)
