"""A reasoning model whose reply reaches its limit."""

from dataclasses import replace

import pytest

from etude.chat.thinking import is_cut_off_thinking, share_cut_off
from etude.schema.layout import CALLS_FILE
from etude.schema.tables import CALLS
from tests.support.scripted import scripted

THOUGHT = "Let me see. " * 20


@pytest.mark.parametrize("template", ["hermes", "smollm3", "qwen3", "always_thinks"])
def test_only_a_cut_within_the_thought_is_warned_of_and_counted(site, template, caplog, tmp_path):
    opening = "<think>\n" * (template != "always_thinks")
    text = f"{opening}{THOUGHT}\n</think>\n\n{'Four. ' * 20}"
    attempt = site.attempt(model := scripted(text, template=template, enable_thinking=True))
    whole = len(model.chat.encode(text))
    for limit in (whole + 1, whole - 5):
        assert attempt.chat(max_tokens=limit).choices[0].message.content
    assert "thinking" not in caplog.text
    for chat in (attempt.chat, attempt.streamed_chat):
        assert not chat(max_tokens=20).choices[0].message.content
    assert caplog.text.count("cut off after 20 tokens while the model was thinking") == 1
    calls = attempt.calls
    assert [*map(is_cut_off_thinking, calls)] == [False, False, True, True]
    CALLS.write(tmp_path / CALLS_FILE, [*calls, replace(calls[-1], auxiliary=True)])
    assert share_cut_off([tmp_path]) == 0.5


@pytest.mark.parametrize(
    ("content", "ids", "expected"),
    [("<think>\nHm", [], True), ("", [], True), ("", [1, 2], False), ("\n\n", [], False)],
)
def test_an_endpoint_may_hide_its_thought_or_leave_it_in_the_text(site, content, ids, expected):
    (attempt := site.attempt(scripted(THOUGHT))).chat(max_tokens=2)
    call = replace(attempt.calls[0], response={"content": content}, completion_ids=ids)
    assert is_cut_off_thinking(call) == expected
