"""Tool calls from the model's text to the client, and back into the next prompt."""

import pytest

from etude.algorithms.base import TrainingSignal
from etude.training.samples import merge_calls, prefix_breaks
from tests.support.calls import HELLO, TOOLS, hermes, llama, uses
from tests.support.chat_templates import stock_ids
from tests.support.scripted import scripted

THOUGHT = "<think>\nI should look.\n</think>\n\n"
TWO = f"{hermes()}\n{hermes('Oslo')}"


def converse(attempt, **options):
    """The usual loop: the reply goes back as the client gave it, with a result for each call."""
    [choice] = attempt.chat(tools=TOOLS, **options).choices
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
        for call in choice.message.tool_calls
    ]
    attempt.chat([*HELLO, choice.message, *results], tools=TOOLS)
    return choice


@pytest.mark.parametrize(
    ("template", "text"),
    [
        *[(name, hermes()) for name in ("smollm2", "smollm3", "hermes", "in_turns", "qwen2_5")],
        *[(name, f"Looking.\n{TWO}") for name in ("smollm2", "smollm3", "granite", "qwen2_5")],
        ("sentencepiece", hermes()),
        *[(name, THOUGHT + hermes()) for name in ("hermes", "qwen3")],
        *[(name, llama()) for name in ("llama", "llama3_1", "llama3_2")],
        *[(name, f"{llama()}; {llama('Oslo')}") for name in ("llama", "llama3_2")],
    ],
    ids=lambda value: value if len(value) < 20 else len(value),
)
def test_a_conversation_with_tools_becomes_one_sample(site, template, text):
    attempt = site.attempt(scripted(text, "It rains.", template=template))
    assert converse(attempt).finish_reason == "tool_calls"
    first, second = calls = attempt.calls
    assert uses(first.response["tool_calls"])[0] == ("weather", {"city": "Zürich"})
    assert (second.messages[1], second.tools) == (first.response, TOOLS)
    [sample] = merge_calls(attempt.finish(), calls, TrainingSignal(1.0))
    trained = [token for token, on in zip(sample.input_ids, sample.loss_mask, strict=True) if on]
    assert trained == first.completion_ids + second.completion_ids


@pytest.mark.parametrize("template", ["granite", "llama", "smollm3", "qwen2_5", "llama3_2"])
def test_a_template_that_knows_tools_presents_them_itself(site, template):
    attempt = site.attempt(model := scripted("Hi", template=template))
    attempt.chat(tools=TOOLS)
    assert attempt.calls[0].prompt_ids == stock_ids(model.chat, HELLO, tools=TOOLS)


def test_a_call_that_the_template_writes_otherwise_starts_a_new_sample(site):
    attempt = site.attempt(model := scripted(text := hermes().replace(": ", ":"), "It rains."))
    converse(attempt)
    assert prefix_breaks(attempt.calls) == 1
    assert model.chat.decode(attempt.calls[0].completion_ids) == text


@pytest.mark.parametrize("template", ["hermes", "qwen3"])
def test_reasoning_that_the_template_strips_starts_a_new_sample(site, template):
    attempt = site.attempt(scripted(THOUGHT + "Hi", template=template))
    attempt.chat([*HELLO, attempt.chat().choices[0].message, *HELLO])
    assert prefix_breaks(attempt.calls) == 1


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (hermes().replace('"}}', '"'), {"tools": TOOLS}),
        (hermes().replace("weather", "whether"), {"tools": TOOLS}),
        (hermes(), {"tools": TOOLS, "tool_choice": "none"}),
        (hermes(), {}),
    ],
    ids=["malformed", "unknown", "forbidden", "no tools"],
)
def test_a_call_that_cannot_be_made_reaches_the_agent_as_content_and_is_trained(
    site, text, options
):
    attempt = site.attempt(scripted(f"Well. {text}", template="hermes"))
    for reply in (attempt.chat(**options), attempt.streamed_chat(**options)):
        [choice] = reply.choices
        assert (choice.message.content, choice.message.tool_calls) == (f"Well. {text}", None)
        assert choice.finish_reason == "stop"
    assert [call.trainable for call in attempt.calls] == [True, True]


def test_without_parallel_calls_only_the_first_is_given(site):
    reply = site.attempt(scripted(TWO)).chat(tools=TOOLS, parallel_tool_calls=False)
    assert uses(reply.to_dict()["choices"][0]["message"]["tool_calls"]) == [
        ("weather", {"city": "Zürich"})
    ]


def test_the_setting_chooses_the_format_for_a_template_that_has_none(site):
    attempt = site.attempt(model := scripted(llama(), "It rains.", tool_format="llama3_json"))
    converse(attempt)
    assert '"parameters": <a JSON object>' in model.chat.decode(attempt.calls[0].prompt_ids)
    assert prefix_breaks(attempt.calls) == 0
