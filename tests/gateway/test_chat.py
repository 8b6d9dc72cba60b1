"""/v1/chat/completions, through the official client."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.calls import HELLO, TOOLS, hermes
from tests.support.chat_templates import stock_ids
from tests.support.reference import reply_logits, reply_logprobs, stock_model
from tests.support.scripted import Pause, scripted


def test_a_reply_is_recorded_with_the_ids_of_the_stock_template(site):
    attempt = site.attempt(model := scripted("Good day."))
    reply, [call] = attempt.chat(model="gpt-4o"), attempt.calls
    assert (reply.model, reply.choices[0].finish_reason) == ("policy", "stop")
    assert reply.choices[0].message.content == "Good day."
    assert call.prompt_ids == stock_ids(model.chat, HELLO)
    assert call.completion_ids == model.chat.encode("Good day.<|im_end|>")
    assert (call.trainable, call.weights_id, call.messages) == (True, "w0", HELLO)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(call.prompt_ids), 4)


def test_text_parts_and_developer_messages_reach_the_template(site):
    attempt = site.attempt(model := scripted("Yes"))
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    attempt.chat([{"role": "developer", "content": parts[:1]}, {"role": "user", "content": parts}])
    plain = [{"role": "system", "content": "one"}, {"role": "user", "content": "one\ntwo"}]
    assert attempt.calls[0].prompt_ids == stock_ids(model.chat, plain)


@pytest.mark.parametrize(
    "options",
    [{}, {"n": 3}, {"stop": ["a", "7b"]}, {"max_tokens": 2}, {"logprobs": True, "top_logprobs": 2}],
    ids=str,
)
def test_a_stream_gives_the_same_reply_and_record_as_a_plain_call(site, tiny, options):
    def seen(reply):
        return reply.usage, [
            (c.message.content, c.finish_reason, c.logprobs and len(c.logprobs.content))
            for c in reply.choices
        ]

    plain = site.attempt(tiny)
    streamed = plain.another()
    assert seen(streamed.streamed_chat(**options)) == seen(plain.chat(**options))
    assert len(plain.calls) == options.get("n", 1)
    for one, other in zip(plain.records, streamed.records, strict=True):
        # The second finds its prompt in the cache, so its sums have another order.
        assert vars(one) == vars(other) | {"logprobs": pytest.approx(other.logprobs, abs=1e-5)}


def test_streamed_reasoning_and_calls_are_those_of_a_plain_call(site):
    text = f"<think>\nHm 🦉.\n</think>\n\nLooking.\n{hermes()}\n{hermes('Oslo')}"
    plain = site.attempt(scripted(text, template="hermes"))
    streamed = plain.another()
    whole = plain.chat(tools=TOOLS).choices[0].message
    joined = streamed.streamed_chat(tools=TOOLS).choices[0].message
    assert (joined.content, joined.reasoning_content) == ("Looking.", "Hm 🦉.")
    assert [(c.id, c.function.arguments) for c in joined.tool_calls] == [
        (c.id, c.function.arguments) for c in whole.tool_calls
    ]
    assert plain.records == streamed.records


def test_text_is_streamed_before_the_reply_is_complete(site):
    attempt = site.attempt(scripted(["First", pause := Pause(), " second"]))
    pieces = filter(None, (c.choices[0].delta.content for c in attempt.chat(stream=True)))
    assert next(pieces) == "First"
    pause.over.set()
    assert list(pieces) == [" second"]


def test_calls_that_run_together_are_each_what_they_would_be_alone(site, tiny):
    first = site.attempt(tiny)
    alone, together = ([first.another(seed) for seed in range(12)] for _ in range(2))
    expected = [attempt.chat(stop="ab").choices[0].message.content for attempt in alone]
    with ThreadPoolExecutor(12) as threads:
        replies = list(threads.map(lambda attempt: attempt.streamed_chat(stop="ab"), together))
    assert [reply.choices[0].message.content for reply in replies] == expected
    assert [attempt.calls[0].response["content"] for attempt in together] == expected


def test_choices_differ_and_share_one_prompt_in_the_usage(site, tiny):
    attempt = site.attempt(tiny)
    reply, calls = attempt.chat(n=4), attempt.calls
    assert [c.message.content for c in reply.choices] == [c.response["content"] for c in calls]
    assert len({tuple(call.completion_ids) for call in calls}) == 4
    assert reply.usage.prompt_tokens == len(calls[0].prompt_ids)
    assert reply.usage.completion_tokens == sum(len(call.completion_ids) for call in calls)


@pytest.mark.parametrize("stop", ["Observation:", "\n\n", "vation: r", "🦉🦉"])
@pytest.mark.parametrize("template", ["smollm2", "sentencepiece"])
def test_a_stop_text_ends_sampling_and_is_kept_only_in_the_ids(site, template, stop):
    text = "Act: go. " * 9 + "🦉🦉\n\nObservation: rain, and much more"
    attempt = site.attempt(model := scripted(text, template=template))
    [choice], [call] = attempt.streamed_chat(stop=stop).choices, attempt.calls
    assert (choice.message.content, choice.finish_reason) == (text.partition(stop)[0], "stop")
    assert stop in model.chat.decode(call.completion_ids)
    assert stop not in model.chat.decode(call.completion_ids[:-1])


def test_a_seed_changes_the_draws_and_repeats_them_in_the_same_rollout(site, tiny):
    def drawn(rollout_seed, seed):
        attempt = site.attempt(tiny, seed=rollout_seed)
        attempt.chat(seed=seed)
        return attempt.calls[0].completion_ids

    assert drawn(0, 1) == drawn(0, 1)
    assert drawn(0, 2) != drawn(0, 1) != drawn(1, 1)


@torch.no_grad()
def test_logprobs_are_those_of_a_stock_forward_pass(site, tiny, tiny_model):
    attempt, stock = site.attempt(tiny), stock_model(tiny_model())
    reply = attempt.chat(temperature=0.7, top_p=0.9, logprobs=True, top_logprobs=2)
    [call], details = attempt.calls, reply.choices[0].logprobs.content
    expected = reply_logprobs(stock, call.prompt_ids, call.completion_ids, 0.7, 0.9).tolist()
    assert call.logprobs == pytest.approx(expected, abs=1e-4)
    assert [detail.logprob for detail in details] == call.logprobs[: len(details)]
    assert "".join(detail.token for detail in details) == reply.choices[0].message.content
    best = reply_logits(stock, call.prompt_ids, call.completion_ids).argmax(-1).tolist()
    assert [detail.top_logprobs[0].token for detail in details] == [
        tiny.chat.decode([token]) for token in best[: len(details)]
    ]


@pytest.mark.parametrize("options", [{"temperature": 1e-40}, {"top_p": 0}], ids=str)
def test_other_ways_to_ask_for_the_likeliest_token_are_greedy(site, tiny, options):
    attempt = site.attempt(tiny)
    attempt.chat(temperature=0)
    attempt.chat(**options)
    greedy, call = attempt.calls
    assert (call.completion_ids, call.trainable) == (greedy.completion_ids, False)


def test_a_reply_is_cut_at_its_limit_or_at_the_end_of_the_context(site):
    attempt = site.attempt(model := scripted("one two three four five"))
    assert attempt.chat(max_completion_tokens=2).choices[0].message.content == "one two"
    model.sampler.max_model_len = len(attempt.calls[0].prompt_ids) + 3
    [choice] = attempt.chat(max_tokens=10**6).choices
    assert (choice.message.content, choice.finish_reason) == ("one two three", "length")


@pytest.mark.parametrize("template", ["hermes", "smollm3", "qwen3"])
@pytest.mark.parametrize(
    ("setting", "body", "thinks"),
    [
        (False, {}, False),
        (False, {"enable_thinking": True}, True),
        (None, {"chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_a_request_overrides_the_setting_of_thinking(site, template, setting, body, thinks):
    attempt = site.attempt(model := scripted("Hi", template=template, enable_thinking=setting))
    assert attempt.chat(extra_body=body).choices[0].message.content == "Hi"
    assert attempt.calls[0].prompt_ids == stock_ids(model.chat, HELLO, enable_thinking=thinks)


@pytest.mark.parametrize("template", ["always_thinks", "qwen3_thinking_2507"])
def test_reasoning_that_the_template_opens_is_kept_apart_from_the_content(site, template):
    attempt = site.attempt(scripted("Let me see.\n</think>\n\nFour.", template=template))
    for reply in (attempt.chat(), attempt.streamed_chat()):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("Let me see.", "Four.")
