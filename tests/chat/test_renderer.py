import copy
from datetime import datetime
from itertools import product

import pytest

from etude.chat.template import RenderError
from etude.schema.tool_formats import TOOL_FORMATS
from tests.support.calls import HELLO, TOOLS, WEATHER, hermes, used
from tests.support.chat_templates import ON_HUB, STAND_INS, chat_template, stock_ids
from tests.support.rendering import query_of, renderer_of

PUBLISHED = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_2", "gemma", "gemma3", "mistral", "phi4"]


def text_of(template, messages, **fields):
    return renderer_of(chat_template(template)).render(query_of(messages, **fields)).text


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
    renderer = renderer_of(chat_template(template))
    [name] = (name for name, form in TOOL_FORMATS.items() if form == renderer.tool_format)
    assert (name, renderer.has_native_tools, renderer.reasons) == expected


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
    with pytest.raises(RenderError) as refused:
        text_of(template, HELLO, enable_thinking=not natural)
    assert refused.value.param == "enable_thinking"


def with_template(source):
    chat = copy.copy(chat_template("in_turns"))
    chat.tokenizer = copy.copy(chat.tokenizer)
    chat.source = chat.tokenizer.chat_template = source
    return chat


@pytest.mark.parametrize(
    ("fault", "said_why"),
    [
        ("raise_exception('no greetings')", "no greetings"),
        ("1 // 0", "by zero"),
        ("range(10 ** 9) | list", "too big"),
        ("'{'.format()", "format string"),
    ],
)
def test_a_templates_own_refusal_is_passed_on(fault, said_why):
    source = "{% if messages[-1].content == 'hello' %}{{ " + fault + " }}{% endif %}"
    with pytest.raises(RenderError, match=said_why):
        renderer_of(with_template(source)).render(query_of(HELLO))


@pytest.mark.parametrize("template", [*ON_HUB, *STAND_INS, *PUBLISHED])
def test_roles_in_any_order_are_answered_with_nothing_lost(template):
    renderer = renderer_of(chat_template(template))
    kinds = ["system", "user", "assistant", "calls"]
    for roles in (order for size in (1, 2, 3) for order in product(kinds, repeat=size)):
        messages, words = [], [f"Word{at}" for at in range(len(roles))]
        for role, word in zip(roles, words, strict=True):
            messages += used(word) if role == "calls" else [said(role, word)]
        text = renderer.render(query_of(messages, tools=TOOLS * ("calls" in roles))).text
        wanted = [*words, *(m["content"] for m in messages if m["role"] == "tool")]
        assert [part for part in wanted if part not in text] == [], roles


def test_repeated_roles_are_joined_only_for_a_template_that_needs_it():
    messages = [said("user", "Context."), said("user", "Question.")]
    joined = [said("user", "Context.\n\nQuestion.")]
    for template, given in (("smollm2", messages), ("in_turns", joined), ("gemma3", joined)):
        chat = chat_template(template)
        assert chat.encode(text_of(template, messages)) == stock_ids(chat, given)


def test_a_template_that_drops_a_repeated_role_in_silence_gets_it_joined():
    source = "{% for m in messages %}"
    source += "{{ m.content if loop.changed(m.role) }}|{% endfor %}"
    messages = [said("user", "One."), said("user", "Two.")]
    assert renderer_of(with_template(source)).render(query_of(messages)).text == "One.\n\nTwo.|"


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "llama3_2"])
def test_half_a_character_in_a_calls_arguments_stays_its_escape(template):
    chat, text = chat_template(template), text_of(template, [*HELLO, *used("cut \ud83d")[:1]])
    assert "cut \\ud83d" in chat.decode(chat.encode(text))


@pytest.mark.parametrize("template", ["smollm3", "llama3_2"])
def test_a_template_that_prints_the_date_prints_the_one_given(template):
    renderer = renderer_of(chat_template(template), now=datetime(1999, 5, 17))
    assert "17 May 1999" in renderer.render(query_of(HELLO)).text


@pytest.mark.parametrize("form", ["%d %b %Y", "%A, %B %-d, %Y at %I:%M %p", "%F %T.%f", "%j"])
def test_the_date_is_written_as_python_writes_it(form):
    source = "  {% set form = '" + form + "' %}{{ strftime_now(form) if strftime_now is defined }}"
    now = datetime(1999, 5, 7, 13, 2, 3)
    assert with_template(source).render(HELLO, now=now) == now.strftime(form)
