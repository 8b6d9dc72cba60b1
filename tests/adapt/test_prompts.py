import copy

import pytest

from etude.adapt.prompts import Dialect, Refused
from etude.schema.queries import Query
from tests.support.calls import HELLO, TOOLS, WEATHER, hermes, used
from tests.support.chat_templates import ON_HUB, STAND_INS, chat_template, stock_ids

PUBLISHED = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_2", "gemma", "gemma3", "mistral", "phi4"]


def text_of(template, messages, **fields):
    return Dialect(chat_template(template)).prompt(Query(messages, **fields)).text


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("smollm2", ("hermes", False, False)),
        ("smollm3", ("hermes", True, True)),
        ("granite", ("hermes", True, False)),
        ("hermes", ("hermes", True, True)),
        ("llama", ("llama3_json", True, False)),
        ("qwen2_5", ("hermes", True, False)),
        ("qwen3", ("hermes", True, True)),
        ("qwen3_coder", ("hermes", False, False)),
        ("llama3_1", ("llama3_json", True, False)),
        ("gemma3", ("hermes", False, False)),
    ],
)
def test_a_templates_habits_are_found_by_trying_it(template, expected):
    dialect = Dialect(chat_template(template))
    assert (dialect.tool_format_name, dialect.has_native_tools, dialect.reasons) == expected


@pytest.mark.parametrize("template", [*ON_HUB, *STAND_INS, *PUBLISHED])
def test_nothing_that_an_agent_sends_is_lost_or_changed(template):
    messages = [
        said("system", "Rule one."),
        said("developer", "Rule two."),
        said("user", "First question."),
        *used("Oslo", "Lima"),
        said("user", "Second question."),
        said("assistant", "An answer."),
        said("system", "Rule three."),
        said("user", "Third question."),
    ]
    before = copy.deepcopy(messages)
    text = text_of(template, messages, tools=TOOLS)
    wanted = [*filter(None, (m["content"] for m in messages)), WEATHER["description"], '"Lima"']
    assert [part for part in wanted if part not in text] == []
    assert messages == before


@pytest.mark.parametrize("template", ["granite", "llama", "qwen2_5", "qwen3", "llama3_2"])
def test_a_history_of_calls_is_written_by_the_template_itself(template):
    chat, stock = chat_template(template), used("Oslo")
    stock[0]["tool_calls"][0]["function"]["arguments"] = {"city": "Oslo"}
    stock[0]["content"] = ""
    text = text_of(template, [*HELLO, *used("Oslo")], tools=TOOLS)
    assert chat.encode(text) == stock_ids(chat, [*HELLO, *stock], tools=TOOLS)


def test_a_template_without_tools_gets_them_as_text():
    messages = [said("system", "Be brief."), *HELLO, *used("Oslo", "Lima")]
    system, _, calls, results, _ = text_of("smollm2", messages, tools=TOOLS).split("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\nBe brief.\n\nYou can use these tools:\n{")
    assert calls == f"<|im_start|>assistant\n{hermes('Oslo')}\n{hermes('Lima')}"
    assert results == (
        "<|im_start|>user\n<tool_response>\nRain in Oslo\n</tool_response>"
        "\n<tool_response>\nRain in Lima\n</tool_response>"
    )


def test_strict_does_not_change_the_prompt():
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
    assert text_of("hermes", HELLO, tools=strict) == text_of("hermes", HELLO, tools=TOOLS[:1])


def test_arguments_that_are_not_json_are_shown_as_they_are():
    asking, result = used("Oslo")
    asking["tool_calls"][0]["function"]["arguments"] = "{city"
    assert '"arguments": "{city"' in text_of("smollm2", [*HELLO, asking, result])


@pytest.mark.parametrize(("template", "natural"), [("smollm2", False), ("always_thinks", True)])
def test_thinking_is_refused_only_against_a_template_that_cannot_switch(template, natural):
    assert text_of(template, HELLO, enable_thinking=natural) == text_of(template, HELLO)
    with pytest.raises(Refused, match="cannot turn reasoning"):
        text_of(template, HELLO, enable_thinking=not natural)


def test_a_templates_own_refusal_is_passed_on():
    with pytest.raises(Refused, match="take turns"):
        text_of("in_turns", [*HELLO, *HELLO])
