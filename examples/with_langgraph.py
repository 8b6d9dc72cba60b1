"""LangChain's agent, which runs as a LangGraph graph."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langsmith import tracing_context

import etude
from examples.common import INSTRUCTIONS, MAX_TURNS, calculator, score


@etude.rollout
async def solve(task: dict, llm: etude.LLM) -> float:
    model = ChatOpenAI(model=llm.model, base_url=llm.base_url, api_key=llm.api_key)
    graph = create_agent(model, tools=[calculator], system_prompt=INSTRUCTIONS)
    with tracing_context(enabled=False):  # or LANGSMITH_TRACING would upload every rollout
        state = await graph.ainvoke(
            {"messages": [{"role": "user", "content": task["question"]}]},
            {"recursion_limit": 2 * MAX_TURNS},  # a turn is two nodes: the model and its tools
        )
    return score(state["messages"][-1].text, task)
