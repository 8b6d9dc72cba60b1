"""An agent on AgentScope 2, which streams its replies. It traces only if given a middleware."""

from agentscope.agent import Agent, InjectionConfig, ReActConfig
from agentscope.credential import OpenAICredential
from agentscope.message import UserMsg
from agentscope.model import OpenAIChatModel
from agentscope.tool import FunctionTool, Toolkit

import etude
from examples.common import INSTRUCTIONS, MAX_TURNS, calculator, score


@etude.rollout
async def solve(task: dict, llm: etude.LLM) -> float:
    model = OpenAIChatModel(OpenAICredential(base_url=llm.base_url, api_key=llm.api_key), llm.model)
    agent = Agent(
        name="Solver",
        system_prompt=INSTRUCTIONS,
        model=model,
        # A tool that is not read-only waits for a person's permission.
        toolkit=Toolkit([FunctionTool(calculator, is_read_only=True)]),
        # After these, it asks once more for an answer without tools.
        react_config=ReActConfig(max_iters=MAX_TURNS - 1),
        # The time of day in the prompt would make a seeded run unrepeatable.
        injection_config=InjectionConfig(inject_runtime_state=False),
    )
    async with model.client:
        reply = await agent.reply(UserMsg("user", task["question"]))
    if reply.finished_reason == "exceed_max_iters":
        raise etude.PolicyFailure("too many turns")
    return score(reply.get_text_content(), task)
