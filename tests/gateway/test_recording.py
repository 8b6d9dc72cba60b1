"""What is recorded, under whose name, and what of it is trained on."""

import http.client
import json
import threading
from urllib.parse import urlsplit

import openai
import pytest

from etude.config.secrets import Redactor
from etude.schema.records import Status
from tests.support.calls import HELLO, WEATHER
from tests.support.scripted import PATIENCE, Pause, scripted

SECRET = "sk-0123456789abcdef"


def give_up(attempt, pause):
    """Sends a plain request, and hangs up while the model is at `pause`."""
    address = urlsplit(f"{attempt.url}/chat/completions")
    connection = http.client.HTTPConnection(address.netloc)
    body = json.dumps({"model": "policy", "messages": HELLO})
    connection.request("POST", address.path, body, {"authorization": f"Bearer {attempt.lease.key}"})
    assert pause.reached.wait(PATIENCE)
    connection.close()
    calls = attempt.wait_for_calls()
    pause.over.set()
    return calls


def test_a_reply_that_the_client_gave_up_on_is_stopped_and_not_trained(site):
    attempt = site.attempt(model := scripted(["One", pause := Pause(), " two three four"]))
    [call] = give_up(attempt, pause)
    assert (call.trainable, call.finish_reason) == (False, "disconnected")
    assert len(model.sampler.completions[0].result(PATIENCE).token_ids) == 2


def test_a_stream_that_the_agent_read_and_closed_is_trained_as_far_as_it_came(site):
    attempt = site.attempt(model := scripted(["One", pause := Pause(), " two three"]))
    with attempt.chat(stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    [call] = attempt.wait_for_calls()
    pause.over.set()
    assert (call.trainable, call.finish_reason) == (True, "disconnected")
    assert call.completion_ids == model.chat.encode("One")


def test_a_failure_is_made_up_for_only_by_an_answer_to_the_same_request(site):
    def after_a_failure(script):
        attempt = site.attempt(scripted([OSError("no memory")], script))
        with pytest.raises(openai.InternalServerError, match="no memory"):
            attempt.chat()
        return attempt

    repeated, other = after_a_failure("Hi"), after_a_failure("Hi")
    unheard = after_a_failure(["Hi", pause := Pause()])
    repeated.chat()
    other.chat(max_tokens=5)
    give_up(unheard, pause)
    assert [each.finish().reward for each in (repeated, other, unheard)] == [1.0, None, None]


def test_a_failure_that_nobody_foresaw_has_openais_shape_and_is_never_scored(site):
    attempt = site.attempt(model := scripted("Hi"))
    model.sampler.submit = lambda *_: 1 / 0
    with pytest.raises(openai.InternalServerError) as failure:
        attempt.chat()
    assert (failure.value.type, attempt.finish(0.0).reward) == ("server_error", None)


def test_an_auxiliary_model_answers_to_its_name_and_is_never_trained(site):
    judge = scripted("Guilty.", name="big")
    attempt = site.attempt(scripted("Hi"), auxiliary={"judge": judge}, trained_agents=".*")
    attempt.chat()
    attempt.chat(model="judge")
    at_address = site.client(attempt.llm.named("judge").base_url, attempt.lease.key)
    at_address.responses.create(model="gpt-4o", input="hello")
    assert [(c.agent, c.model, c.auxiliary, c.trainable) for c in attempt.calls] == [
        (None, "policy", False, True),
        *[("judge", "big", True, False)] * 2,
    ]
    assert [card.id for card in attempt.client.models.list()] == ["policy", "judge"]
    assert [attempt.client.models.retrieve(n).id for n in ("judge", "a/b")] == ["judge", "policy"]


@pytest.mark.parametrize(
    ("pattern", "trained"),
    [
        (None, [None, "plan", "planner", "critic"]),
        ("plan", ["plan"]),
        ("plan.*|", [None, "plan", "planner"]),
    ],
)
def test_the_pattern_chooses_whose_calls_are_trained(site, pattern, trained):
    attempt = site.attempt(scripted("Hi"), trained_agents=pattern)
    attempt.chat()
    attempt.chat(extra_headers={"X-Etude-Agent": "plan"})
    for name in ("planner", "critic"):
        client = site.client(attempt.llm.named(name).base_url, attempt.lease.key)
        client.responses.create(model="m", input="a", extra_headers={"X-Etude-Agent": "plan"})
    assert [call.agent for call in attempt.calls] == [None, "plan", "planner", "critic"]
    assert [call.agent for call in attempt.calls if call.trainable] == trained


def test_a_header_is_held_to_the_rule_for_an_agents_name(site):
    with pytest.raises(openai.BadRequestError, match=r"\b100\b") as refusal:
        site.attempt(scripted("Hi")).chat(extra_headers={"X-Etude-Agent": "x" * 101})
    assert refusal.value.code == "invalid_value"


def test_secrets_are_masked_in_the_text_and_in_the_ids(site):
    attempt = site.attempt(model := scripted("Hi"), redact=Redactor([SECRET]))
    both = f"{SECRET} {attempt.lease.key}"
    attempt.chat(
        [{"role": "user", "content": both}],
        tools=[{"type": "function", "function": WEATHER | {"description": both}}],
        stop=both,
        extra_headers={"X-Etude-Agent": SECRET},
    )
    [call] = attempt.calls
    stored = repr(call) + model.chat.decode(call.prompt_ids)
    assert (SECRET in stored, attempt.lease.key in stored) == (False, False)
    assert call.messages[0]["content"] == "[secret] [secret]"


def test_step_rewards_add_up_on_the_policys_last_call(site):
    attempt = site.attempt(scripted("Hi"), auxiliary={"judge": scripted("Good")})
    attempt.chat()
    attempt.chat()
    attempt.post("rewards", json={"reward": 0.25})
    attempt.chat(model="judge")
    attempt.post("rewards", json={"reward": 1})
    assert [call.step_reward for call in attempt.calls] == [None, 1.25, None]
    assert attempt.finish(None).reward == 1.25


@pytest.mark.parametrize(
    "body",
    [1, {}, {"reward": "1"}, {"reward": None}, {"reward": 10**400}, {"reward": 1, "call": 0}],
    ids=lambda body: f"{body!s:.24}",
)
def test_a_step_reward_that_is_no_plain_number_is_refused(site, body):
    attempt = site.attempt(scripted("Hi"))
    assert (attempt.post("rewards", json=body).status_code, attempt.transcript.spans) == (400, [])


@pytest.mark.parametrize(
    ("first", "second"), [("gpt-4o-mini", "gpt-4o"), ("policy", "gpt-4o"), ("policy", "jugde")]
)
def test_the_policy_does_not_stand_in_for_a_second_model(site, first, second):
    attempt = site.attempt(scripted("Hi"), auxiliary={"judge": scripted("Good")})
    attempt.chat(model=first)
    with pytest.raises(openai.BadRequestError, match=f"'{first}'.*'{second}'.*judge") as refusal:
        attempt.chat(model=second)
    assert (refusal.value.code, refusal.value.param) == ("second_model", "model")
    assert len(attempt.calls) == 1
    # Each attempt has its own choice of name.
    (other := attempt.another()).chat(model=second)
    ended = attempt.finish()
    assert (ended.reward, other.finish().reward) == (None, 1.0)
    assert "auxiliary_models" in ended.error and "aliases" in ended.error


def test_an_auxiliary_model_answers_to_its_aliases_untouched(site):
    judge = {"auxiliary": {"judge": scripted("Good")}, "aliases": {"gpt-4o": "judge"}}
    attempt = site.attempt(scripted("Hi"), sampling="replaced", **judge)
    for model in ("gpt-4o-mini", "gpt-4o"):
        attempt.chat(model=model, temperature=0.2)
    assert [
        (c.response["content"], c.agent, c.trainable, c.temperature) for c in attempt.calls
    ] == [
        ("Hi", None, True, 1),
        ("Good", "judge", False, 0.2),
    ]


@pytest.fixture
def queued(site, monkeypatch):
    """An attempt whose first call is left waiting before its first token."""
    monkeypatch.setattr("etude.gateway.response._WAIT_SECONDS", 0)
    noted, add_fault, pause = threading.Event(), site.store.add_fault, Pause()
    monkeypatch.setattr(site.store, "add_fault", lambda *given: (add_fault(*given), noted.set()))
    attempt = site.attempt(scripted([pause, "Hi"], "Hi"))
    address = urlsplit(f"{attempt.url}/chat/completions")
    connection = http.client.HTTPConnection(address.netloc)
    body = json.dumps({"model": "policy", "messages": HELLO})
    connection.request("POST", address.path, body, {"authorization": f"Bearer {attempt.lease.key}"})
    assert noted.wait(PATIENCE)
    assert pause.reached.wait(PATIENCE)
    yield attempt
    connection.close()
    pause.over.set()


@pytest.mark.parametrize("status", [Status.SUCCEEDED, Status.FAILED])
def test_giving_up_in_the_queue_is_no_score_even_before_the_gateway_hears_of_it(queued, status):
    queued.chat(max_tokens=5)
    ended = queued.finish(0.0, status)
    assert (ended.reward, "runners.concurrency" in ended.error) == (None, True)


def test_a_wait_is_made_up_for_by_an_answer_to_the_same_request(queued):
    queued.chat()
    assert queued.finish().reward == 1.0


def test_a_refusal_after_a_wait_is_no_outage(site, monkeypatch):
    monkeypatch.setattr("etude.gateway.response._WAIT_SECONDS", 0)
    attempt = site.attempt(scripted("Hi"))
    refusal = attempt.post("completions", json={"prompt": [10**9]})
    assert (refusal.status_code, attempt.finish().reward) == (400, 1.0)
