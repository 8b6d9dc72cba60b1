"""Weights that change while the gateway serves."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from etude.chat.template import ChatTemplate
from etude.config.settings import ModelSettings
from etude.engines.token_model import TokenModel
from etude.gateway.swapping import SwappableModel
from etude.schema.sampling import Completion, Decoding, Token
from tests.support.calls import HELLO
from tests.support.processes import wait_until
from tests.support.scripted import PATIENCE, Pause, scripted
from tests.support.stage import chat, recording_gateway, run_agent


class HeldSampler:
    max_model_len = 64

    def __init__(self):
        self.asked = []

    def submit(self, prompt_ids, decoding, listener):
        listener(Token(5, -1.0, [], False))
        self.asked.append(Future())
        return self.asked[-1]

    def answer(self):
        wait_until(lambda: self.asked)
        self.asked.pop().set_result(Completion([5], [-1.0], "stop"))


def test_a_reply_ends_with_the_weights_that_began_it_and_later_calls_wait(tiny_model, tmp_path):
    old, new, template = HeldSampler(), HeldSampler(), ChatTemplate(tiny_model())
    loading, loaded, second_call = threading.Event(), threading.Event(), threading.Event()

    def model(name, sampler):
        return TokenModel(ModelSettings(path="tiny"), name, template, sampler, Decoding(1, 1, 4))

    def load():
        loading.set()
        loaded.wait(90)
        return model("new", new)

    def agent(task, llm):
        chat(llm)
        second_call.set()
        chat(llm)
        return 1.0

    swappable = SwappableModel(model("old", old))
    with recording_gateway(tmp_path / "store.db", swappable) as store, ThreadPoolExecutor() as pool:
        running = pool.submit(run_agent, store, agent)
        wait_until(lambda: old.asked)
        handing = pool.submit(swappable.hand_over, load)
        assert not loading.wait(0.3)
        old.answer()
        assert loading.wait(90) and second_call.wait(90)
        assert not loaded.wait(0.3) and not old.asked
        loaded.set()
        new.answer()
        handing.result()
        [transcript] = running.result()
    assert [call.weights_id for call in transcript.calls] == ["old", "new"]


def test_with_room_for_two_the_new_model_answers_while_the_old_one_finishes(site):
    closed = []

    @contextmanager
    def opened(name, *script):
        yield scripted(list(script), name=name)
        closed.append(name)

    (model := SwappableModel()).load(opened("old", "Old", pause := Pause()))
    attempt = site.attempt(model)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(attempt.chat)
        assert pause.reached.wait(PATIENCE)
        loading = pool.submit(model.load, opened("new", "New"))
        wait_until(lambda: model.name == "new")
        assert (attempt.chat().choices[0].message.content, closed) == ("New", [])
        pause.over.set()
        assert running.result().choices[0].message.content == "Old"
        loading.result()
    model.unload()
    refusal = attempt.post("chat/completions", json={"messages": HELLO})
    assert (refusal.json()["error"]["code"], closed) == ("model_unavailable", ["old", "new"])
