"""Weights that change while the gateway serves."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

from etude.chat.template import ChatTemplate
from etude.config.settings import ModelSettings
from etude.engines.token_model import TokenModel
from etude.gateway.relay import Relay
from etude.schema.sampling import Completion, Decoding, Token
from tests.support.processes import wait_until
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

    relay = Relay(model("old", old))
    with recording_gateway(tmp_path / "store.db", relay) as store, ThreadPoolExecutor() as pool:
        running = pool.submit(run_agent, store, agent)
        wait_until(lambda: old.asked)
        handing = pool.submit(relay.hand_over, load)
        assert not loading.wait(0.3)
        old.answer()
        assert loading.wait(90) and second_call.wait(90)
        assert not loaded.wait(0.3) and not old.asked
        loaded.set()
        new.answer()
        handing.result()
        [transcript] = running.result()
    assert [call.weights_id for call in transcript.calls] == ["old", "new"]
