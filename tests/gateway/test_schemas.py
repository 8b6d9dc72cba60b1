"""Structured replies through the real client, and what is recorded of them."""

import threading
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from etude.chat.grammar import GrammarCompiler
from etude.export.conversations import sft_rows
from etude.schema.tables import CALLS
from tests.support.calls import HELLO, TOOLS, WEATHER
from tests.support.chat_templates import stock_ids
from tests.support.constrained import opened, with_schema
from tests.support.scripted import PATIENCE, scripted


class Route(BaseModel):
    intent: Literal["card", "refund"]


@pytest.fixture(scope="module")
def model(byte_model):
    with opened(byte_model()) as opened_model:
        yield opened_model


def test_a_parsed_reply_is_recorded_with_its_constraint_streamed_or_not(site, model, tmp_path):
    plain, streamed = (site.attempt(model, sampling="replaced") for _ in range(2))
    asked = {"model": "gpt", "messages": HELLO, "response_format": Route, "temperature": 0}
    route = plain.client.chat.completions.parse(**asked).choices[0].message.parsed
    with streamed.client.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == route
    [call] = plain.records
    assert streamed.records == [call]
    assert call.response_format["json_schema"]["name"] == "Route"
    assert call.trainable and "refund" in call.sampling["grammar"]
    assert 0 < sum(call.chosen) < sum(call.forced)
    CALLS.write(tmp_path / "calls.parquet", [call])
    assert list(CALLS.read(tmp_path / "calls.parquet")) == [call]


def test_an_exported_conversation_has_the_prompt_that_the_model_read(site, model):
    (attempt := site.attempt(model)).chat(**with_schema({"enum": [1, 2]}))
    [row], [call] = sft_rows(attempt.calls), attempt.calls
    assert stock_ids(model.chat, row["messages"][:-1]) == call.prompt_ids


def test_a_reply_that_is_cut_off_says_so_and_one_without_a_choice_is_not_trained(site, model):
    attempt = site.attempt(model)
    with pytest.raises(openai.LengthFinishReasonError):
        attempt.client.chat.completions.parse(
            model="m", messages=HELLO, response_format=Route, max_tokens=2
        )
    assert [(c.completion_tokens, c.trainable) for c in attempt.calls] == [(2, False)]


def test_a_grammar_is_compiled_once_and_holds_up_no_other_call(site, monkeypatch):
    begun, released, grammars = threading.Event(), threading.Event(), []
    compile_grammar = GrammarCompiler._compile

    def slowly(self, grammar, *others):
        begun.set()
        assert released.wait(PATIENCE)
        grammars.append(grammar)
        return compile_grammar(self, grammar, *others)

    monkeypatch.setattr(GrammarCompiler, "_compile", slowly)
    attempt, asked = site.attempt(scripted("1")), with_schema({"enum": [1, 2]})
    (slow := threading.Thread(target=lambda: attempt.chat(**asked))).start()
    assert begun.wait(PATIENCE)
    assert attempt.another().chat().choices[0].message.content == "1"
    released.set()
    slow.join()
    compiled = len(grammars)
    attempt.chat(**asked)
    assert len(grammars) == compiled


@pytest.mark.parametrize(
    "asked",
    [with_schema({}), {"tools": TOOLS, "tool_choice": "required"}, {"presence_penalty": 1}],
    ids=["schema", "tool_choice", "penalty"],
)
def test_an_endpoint_takes_constraints_unless_its_replies_are_trained_on(site, model, asked):
    url = site.serve(model)
    site.attempt(site.endpoint(url)).chat(max_tokens=2, **asked)
    with pytest.raises(openai.BadRequestError) as refused:
        site.attempt(site.endpoint(url, for_training=True)).chat(**asked)
    assert refused.value.code == "unsupported_parameter"


def test_an_endpoint_that_is_trained_on_is_not_asked_for_strict_tools(site):
    served = site.attempt(scripted("Hi"))
    endpoint = site.endpoint(served.url, served.lease.key, for_training=True)
    site.attempt(endpoint).chat(
        tools=[{"type": "function", "function": WEATHER | {"strict": True}}]
    )
    assert "grammar" not in served.calls[0].sampling
