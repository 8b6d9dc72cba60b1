"""What of a call or of feedback may reach the disk, and how long it stays."""

import json
import re
import time
from dataclasses import replace

import pytest

from etude.config.references import standing_for
from etude.config.secrets import MASK
from etude.config.settings import TrafficSettings
from etude.schema.errors import InvalidCode
from etude.schema.queries import tool_call
from etude.schema.traffic import Feedback, ServedCall
from etude.traffic.log import TrafficLog
from etude.traffic.retention import Retention, expire
from tests.support.records import make_call
from tests.support.serving import bytes_in

PHONE, DAY = "5551234567", 86_400


def retention(hook, root):
    with standing_for({"hooks:redact": hook}):
        return Retention(TrafficSettings(redact="hooks:redact"), root)


def no_numbers(text):
    return re.sub(r"\b\d{10}\b", "[phone]", text)


def served(text="hello", receipt="r", age=0, **fields):
    call = make_call("", 0, [1, 2], [3])
    fields = {"messages": [{"role": "user", "content": text}], "forced": [False]} | fields
    call = replace(call, started_at=time.time() - age, **fields)
    return ServedCall(receipt, call, "base", tokenizer="rev")


def test_a_call_keeps_its_ids_only_while_its_text_is_the_same(tmp_path):
    gate, clean = retention(no_numbers, tmp_path), served()
    assert gate.call(clean) == clean
    kept = gate.call(replace(clean, metadata={"from": PHONE}))
    assert (kept.call, kept.metadata) == (clean.call, {"from": "[phone]"})
    kept = gate.call(served(f"Call {PHONE}"))
    assert kept.call.messages[0]["content"] == "Call [phone]"
    ids = kept.call.prompt_ids, kept.call.completion_ids, kept.call.logprobs, kept.call.forced
    assert not any([*ids, kept.tokenizer, kept.call.trainable])


def test_the_hook_sees_every_text_and_json_stays_json(tmp_path):
    arguments = json.dumps({"to": int(PHONE), "note": f"or\n{PHONE}", "count": 2})
    response = {"role": "assistant", "content": None, "reasoning_content": PHONE}
    response["tool_calls"] = [tool_call("1", "dial", arguments)]
    call = served(
        [{"type": "text", "text": PHONE}],
        response=response,
        tools=[{"type": "function", "function": {"name": "dial", "description": PHONE}}],
        response_format={"json_schema": {"schema": {"enum": [PHONE]}}},
        sampling={"grammar": PHONE, "prefill": PHONE, "top_p": 1.0},
    )
    gate = retention(no_numbers, tmp_path)
    kept = gate.call(replace(call, options={"prefill": PHONE, "stop": [PHONE]}))
    said = gate.feedback(Feedback(time.time(), "r", correction=response, comment=PHONE))
    assert PHONE not in repr([kept, said])
    function = kept.call.response["tool_calls"][0]["function"]
    assert json.loads(function["arguments"]) == {"to": "[phone]", "note": "or\n[phone]", "count": 2}


def test_the_hook_leaves_structure_and_names_and_no_prompt_of_ids(tmp_path):
    gate = retention(lambda text: "x", tmp_path)
    response = {"role": "assistant", "tool_calls": [tool_call("1", "dial", "{}")]}
    call = served(messages=[{"role": "prompt", "content": [1, 2]}], response=response)
    kept = gate.call(replace(call, user="ann", session="s"))
    assert kept.call.response == {"role": "assistant", "tool_calls": [tool_call("1", "dial", "x")]}
    assert (kept.user, kept.session, kept.call.messages[0]["content"]) == ("ann", "s", "")


@pytest.mark.parametrize("hook", [int, lambda text: None])
def test_a_hook_that_fails_is_reported_without_the_text(tmp_path, hook):
    with pytest.raises(InvalidCode) as error:
        retention(hook, tmp_path).call(served("private"))
    assert "private" not in str(error.value)


def test_what_is_too_old_is_not_stored_and_leaves_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr("etude.traffic.retention._ROWS_AT_ONCE", 2)
    settings, now = TrafficSettings(keep_days=1), time.time()
    old = [served("bygone", str(number), age=2 * DAY) for number in range(5)]
    stale, gate = (
        Feedback(now - 2 * DAY, session="s", comment="bygone"),
        Retention(settings, tmp_path),
    )
    assert (gate.call(old[0]), gate.feedback(stale)) == (None, None)
    with TrafficLog(tmp_path) as log:
        log.add_calls([*old, served("recent")])
        log.add_feedback([stale, Feedback(now, "4", comment="bygone"), Feedback(now, "r", score=1)])
        assert expire(log, TrafficSettings()) == (0, 0)
        assert (expire(log, settings), log.counts()) == ((5, 2), (1, 1))
        assert (b"bygone" in (disk := bytes_in(tmp_path)), b"recent" in disk) == (False, True)


def test_a_sessions_feedback_expires_with_its_last_call(tmp_path):
    ages = {"ended": ("ended", 3), "early": ("going", 3), "late": ("going", 1)}
    with TrafficLog(tmp_path) as log:
        for receipt, (session, days) in ages.items():
            log.add_calls([replace(served(receipt=receipt, age=days * DAY), session=session)])
        log.add_feedback(
            Feedback(time.time(), session=s, score=1) for s in ("ended", "going", "new")
        )
        assert expire(log, TrafficSettings(keep_days=2)) == (2, 1)
        assert [said.session for said in log.feedback()] == ["going", "new"]


def test_a_key_in_metadata_is_masked_however_it_is_named(tmp_path):
    keys = ["token", "openaiApiKey", "x-api-key", "secret_key", "Helicone-Auth", "AUTHORIZATION"]
    others = dict.fromkeys(["max_tokens", "author", "cache_key"], "kept")
    given = replace(served(), metadata=dict.fromkeys(keys, "private") | others)
    kept = Retention(TrafficSettings(), tmp_path).call(given).metadata
    assert {name: value for name, value in kept.items() if value != MASK} == others
