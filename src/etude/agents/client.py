"""The OpenAI client of the bundled agents."""

import ssl
from typing import Any

import openai

from etude.schema.resources import LLM

# Shared, because loading certificates for each rollout's client takes longer than its calls.
_TLS = ssl.create_default_context()


def connect(llm: LLM) -> openai.AsyncOpenAI:
    return openai.AsyncOpenAI(
        base_url=llm.base_url,
        api_key=llm.api_key,
        default_headers={"Authorization": f"Bearer {llm.api_key}"},  # over OPENAI_CUSTOM_HEADERS
        timeout=None,  # the attempt has a deadline, and a reply may queue for long
        http_client=openai.DefaultAsyncHttpxClient(verify=_TLS),
    )


async def ask(client: openai.AsyncOpenAI, llm: LLM, messages: list[Any]) -> str:
    reply = await client.chat.completions.create(model=llm.model, messages=messages)
    return reply.choices[0].message.content or ""
