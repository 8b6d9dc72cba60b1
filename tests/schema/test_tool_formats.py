import pytest

from etude.schema.tool_formats import TOOL_FORMATS, without_partial
from tests.support.calls import hermes, llama

HERMES, LLAMA = TOOL_FORMATS["hermes"], TOOL_FORMATS["llama3_json"]
OSLO = ("weather", {"city": "Oslo"})


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_what_a_format_writes_it_reads(name):
    form = TOOL_FORMATS[name]
    uses = [("echo", {"text": '</tool_call>; "<tool_call>" {é}', "n": [1, None]}), ("clock", {})]
    text = form.write(uses)
    assert form.read(text) == ("", uses)


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (HERMES, "No call. ", ("No call. ", [])),
        (HERMES, f"Before.\n{hermes('Oslo')} After.\n", ("Before. After.", [OSLO])),
        (HERMES, hermes("Oslo").removesuffix("</tool_call>"), ("", [OSLO])),
        (HERMES, '<tool_call>{"name": "clock"}</tool_call>', ("", [("clock", {})])),
        (HERMES, '<tool_call>{"name": "a", "arguments": "{\\n}"}', ("", [("a", {})])),
        (LLAMA, f"Like {llama()}", (f"Like {llama()}", [])),
        (LLAMA, f" {llama('Oslo')}\n{llama('Oslo')}", ("", [OSLO, OSLO])),
        (LLAMA, '{"type": "function", "name": "clock", "arguments": {}}', ("", [("clock", {})])),
    ],
)
def test_the_habits_of_models_are_understood(form, text, expected):
    assert form.read(text) == expected


@pytest.mark.parametrize("name", TOOL_FORMATS)
@pytest.mark.parametrize(
    "body",
    [
        '{"name": "a", "arguments": {',
        '{"name": 1}',
        '{"name": "Ada", "age": 36}',
        '{"name": "a", "arguments": [1]}',
        '{"name": "a", "arguments": {"x": NaN}}',
        '{"name": "a", "arguments": {"x": 1e999}}',
        '{"name": "a", "arguments": {"x": "\\ud83e"}}',
        '{"name": "a", "arguments": "{} {}"}',
        '{"name": "a", "arguments": "{\\"x\\": NaN}"}',
        '{"name": "a"} and more',
        '{"name": ' + "[" * 10**5,
    ],
    ids=lambda body: body[:50],
)
def test_a_malformed_call_is_a_value_error(name, body):
    form = TOOL_FORMATS[name]
    with pytest.raises(ValueError):
        form.read(form.opener + body + form.closer)


def test_the_longest_possible_start_of_a_marker_is_held_back():
    assert without_partial("say abab", ["bx", "ababc"]) == "say "
    assert without_partial("say abab", ["x", "b"]) == "say abab"
