"""A router as it runs in production. It knows nothing of Etude."""

from typing import Literal

from openai import OpenAI
from pydantic import BaseModel

client = OpenAI()


class Route(BaseModel):
    intent: Literal[
        "card_arrival",
        "lost_or_stolen_card",
        "exchange_rate",
        "top_up_failed",
        "request_refund",
        "change_pin",
        "terminate_account",
        "transfer_timing",
    ]


def route(text: str) -> Route:
    reply = client.chat.completions.parse(
        model="gpt-4o-mini",
        messages=[
            {"role": "system", "content": "Route the customer's message to the right team."},
            {"role": "user", "content": text},
        ],
        response_format=Route,
        temperature=0,
    )
    return reply.choices[0].message.parsed
