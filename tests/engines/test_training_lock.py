import threading

import pytest

from etude.engines import runtime
from etude.schema.sampling import Decoding
from tests.engines.test_sampler import open_sampler
from tests.support.reference import stock_model

DECODING = Decoding(0.0, 1.0, max_tokens=4, seed=0)


@pytest.fixture
def sampler(tiny_model):
    with open_sampler(stock_model(tiny_model("llama"))) as opened:
        yield opened


def test_a_sampler_waits_for_a_training_turn_even_one_that_fails(sampler):
    with pytest.raises(ZeroDivisionError), runtime.training_lock():
        reply = sampler.submit([2, 3], DECODING)
        with pytest.raises(TimeoutError):
            reply.result(timeout=0.5)
        raise ZeroDivisionError
    assert reply.result(timeout=60).token_ids


def test_training_waits_for_the_replies_that_have_begun(sampler, monkeypatch):
    monkeypatch.setattr(runtime, "_PATIENCE_SECONDS", 120)
    began = threading.Event()
    reply = sampler.submit([2, 3], DECODING, lambda token: began.set())
    assert began.wait(60)
    with runtime.training_lock():
        assert reply.done()


def test_a_sampler_that_never_rests_does_not_stop_training(sampler, monkeypatch):
    monkeypatch.setattr(runtime, "_PATIENCE_SECONDS", 0.1)
    began, trained = threading.Event(), threading.Event()
    reply = sampler.submit([2, 3], DECODING, lambda token: began.set() or trained.wait(60))
    assert began.wait(60)
    with runtime.training_lock():
        assert not reply.done()
        trained.set()
