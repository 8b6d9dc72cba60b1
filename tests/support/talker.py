"""An endpoint whose replies are a function of the question, behind the real gateway."""

import asyncio
from contextlib import contextmanager
from types import SimpleNamespace

from etude.gateway.routes import add_serving_routes
from etude.schema.messages import AssistantMessage
from etude.schema.queries import Reply
from etude.utils.http import address_of, listening, new_app, serving


class Talker:
    name, weights_id = "talker", ""

    def __init__(self, answer):
        self.answer, self.asked = answer, []

    def begin(self, query, seed, on_progress):
        text = self.answer(question := query.messages[-1].text)
        self.asked.append(question)
        reply = asyncio.get_running_loop().create_future()
        ending = "length" if text.endswith("...") else "stop"
        reply.set_result(Reply(AssistantMessage(text), ending, {}, 10, 1, [], [], []))
        return SimpleNamespace(reply=reply)


@contextmanager
def talking(answer):
    add_serving_routes(app := new_app(), talker := Talker(answer), None)
    with listening() as listener, serving(app, listener):
        talker.endpoint = {"base_url": f"{address_of(listener)}/v1", "model": "talker"}
        yield talker
