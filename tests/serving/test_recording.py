"""What `etude serve --record` keeps of a call, and what it does when it cannot."""

import json
import shutil
import sqlite3
import threading
from contextlib import closing

import anthropic
import openai
import pytest

from etude.traffic import writer
from tests.support.calls import HELLO, TOOLS, hermes
from tests.support.scripted import PATIENCE, Pause, scripted
from tests.support.serving import bytes_in, eventually
from tests.support.stage import embedded

BODIES = {
    "chat/completions": {"messages": HELLO},
    "completions": {"prompt": "hello"},
    "responses": {"input": "hello"},
    "messages": {"messages": HELLO},
}


def events(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", BODIES)
def test_a_call_is_in_the_log_under_its_id_when_the_reply_ends(serve, api, stream):
    server, who = serve(), {"X-Etude-Session": "café".encode(), "X-Etude-User": "ann"}
    body = BODIES[api] | {"stream": stream, "metadata": {"plan": "free"}, "user": "ignored"}
    response = server.http.post(f"/v1/{api}", json=body, headers=who)
    first = events(response.text)[0] if stream else response.json()
    reply = first.get("response") or first.get("message") or first
    [served] = server.calls
    assert (served.receipt, served.session, served.user) == (reply["id"], "café", "ann")
    assert (served.metadata, served.tokenizer, served.options) == ({"plan": "free"}, "rev", {})
    assert served.call.response == {"role": "assistant", "content": "Hi"}
    assert served.version == response.headers["x-etude-version"] == "base"
    assert reply.get("system_fingerprint") == ("base" if "completions" in api else None)


def test_the_record_is_exact(serve, byte_model):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["x", "y"]}}}
    asked = {"n": 2, "seed": 3, "temperature": 0.8, "frequency_penalty": 0.5, "max_tokens": 9}
    with embedded(byte_model()) as model:
        server, ids = serve(model), {"return_token_ids": True}
        reply = server.chat(response_format=schema, logprobs=True, extra_body=ids, **asked)
        for choice, served in zip(reply.choices, calls := server.calls, strict=True):
            call = served.call
            assert (call.index, call.prompt_ids) == (choice.index, reply.prompt_token_ids)
            assert call.completion_ids == choice.token_ids
            assert call.logprobs == [token.logprob for token in choice.logprobs.content]
            assert (call.response_format, any(call.forced)) == (schema, True)
            assert call.sampling["grammar"]
        assert calls[0].options | {"n": 2} == asked
        server.stop()


def test_another_apis_options_ask_the_same_through_the_chat_api(serve):
    server = serve(scripted(hermes(), hermes(), " there"))
    client = anthropic.Anthropic(base_url=server.url, api_key="none", http_client=server.http)
    tools = [{"name": "weather", "input_schema": TOOLS[0]["function"]["parameters"]}]
    only_one = {"type": "auto", "disable_parallel_tool_use": True}
    for asked in (
        {"messages": HELLO, "tools": tools, "tool_choice": only_one, "stop_sequences": ["!"]},
        {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]},
    ):
        client.messages.create(model="m", max_tokens=99, metadata={"user_id": "bo"}, **asked)
        first = server.calls[-1]
        body = first.options | {"messages": first.call.messages, "tools": first.call.tools}
        assert server.http.post("/v1/chat/completions", json=body).is_success
        again = server.calls[-1]
        assert (again.options, again.call.prompt_ids) == (first.options, first.call.prompt_ids)
        assert first.user == "bo"
    assert server.calls[0].options["parallel_tool_calls"] is False
    assert again.call.response["content"] == "Hi there"
    client.messages.count_tokens(model="m", messages=HELLO)
    assert len(server.calls) == 4


@pytest.mark.parametrize("ending", ["left", "failed"])
def test_a_broken_stream_is_kept_and_can_be_rated_meanwhile(serve, ending):
    pause = Pause()
    server = serve(scripted(["Once upon ", pause, RuntimeError("lost")]))
    stream = server.chat(stream=True)
    receipt = next(stream).id
    assert pause.reached.wait(PATIENCE)
    assert server.rate(id=receipt, score=False).status_code == 200
    stream.close() if ending == "left" else pause.over.set()
    [served] = eventually(lambda: server.calls)
    pause.over.set()
    assert (served.receipt, served.call.finish_reason) == (receipt, "disconnected")
    assert served.call.response["content"] == "Once upon "


def test_a_reply_that_outlasts_a_swap_names_the_version_that_wrote_it(serve):
    server, replies = serve(scripted(["old", pause := Pause()])), []
    (client := threading.Thread(target=lambda: replies.append(server.chat()))).start()
    assert pause.reached.wait(PATIENCE)
    server.promote("abc", scripted("new", name="next"), revision="rev2")
    (swap := threading.Thread(target=server.router.unload, args=["base"])).start()
    eventually(lambda: server.router.loaded == ["abc"])
    replies.append(server.chat())
    pause.over.set()
    client.join(), swap.join()
    assert [reply.system_fingerprint for reply in replies] == ["abc", "base"]
    found = [(s.version, s.tokenizer, s.call.response["content"]) for s in server.calls]
    assert found == [("abc", "rev2", "new"), ("base", "rev", "old")]


def test_without_the_flag_nothing_is_written_and_the_version_is_still_named(serve, tmp_path):
    server = serve(record=False, explore=1.0)
    reply = server.chat(metadata={"k": "v" * 20_000})
    refusal = server.rate(id=reply.id, score=1)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "not_recording")
    assert (reply.system_fingerprint, server.health["recording"]) == ("base", False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "bad",
    [
        {"metadata": {"k": "v" * 20_000}},
        {"metadata": dict.fromkeys(map(str, range(65)), "")},
        {"metadata": ["a"]},
        {"user": "u" * 513},
        {"safety_identifier": {"a": 1}},
    ],
)
def test_what_is_past_a_limit_is_refused(serve, bad):
    with pytest.raises(openai.BadRequestError) as refusal:
        serve().chat(extra_body=bad)
    assert refusal.value.param == next(iter(bad))


def test_a_share_of_sessions_explores_and_keeps_to_it(serve):
    server = serve(explore=0.3)
    for session in [*range(40)] * 2:
        server.chat(headers={"X-Etude-Session": str(session)}, temperature=0)
    used = [served.call.temperature for served in server.calls]
    assert (used[:40], set(used)) == (used[40:], {0, 0.7})
    assert 4 <= used[:40].count(0.7) <= 20
    assert all(served.options == {"temperature": 0} for served in server.calls)


def test_no_key_reaches_the_disk(serve, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hunter2hunter2")
    server = serve(token="the-t0ken-123")
    reply = server.chat("hunter2hunter2 the-t0ken-123", metadata={"Authorization": "Basic b3du"})
    assert server.rate("retry-4-ann", id=reply.id, comment="the-t0ken-123 leaked").is_success
    [served], disk = server.calls, bytes_in(server.folder)
    assert served.call.messages[0]["content"] == "[secret] [secret]"
    assert served.call.prompt_ids == []
    assert b"leaked" in disk
    assert not any(key in disk for key in (b"hunter2", b"t0ken", b"b3du", b"retry-4-ann"))


def test_a_failing_hook_keeps_nothing_of_that_call(serve, tmp_path, monkeypatch):
    hook = "def redact(text):\n    assert 'private' not in text, text\n    return text\n"
    (tmp_path / "fussy_hook.py").write_text(hook)
    monkeypatch.syspath_prepend(tmp_path)
    server = serve(redact="fussy_hook.py:redact")
    reply = server.chat("private")
    health = eventually(lambda: "recording_error" in (found := server.health) and found)
    assert (reply.choices[0].message.content, health["recording"]) == ("Hi", False)
    assert "traffic.redact" in health["recording_error"]
    assert server.rate(id=server.chat().id, comment="private").status_code == 503
    assert (len(server.calls), server.health["recording"]) == (1, True)
    assert b"private" not in bytes_in(server.folder) + json.dumps(health).encode()


def test_a_locked_log_holds_up_no_reply_and_loses_no_call(serve, monkeypatch):
    monkeypatch.setattr("etude.serving.feedback._WAIT_SECONDS", 0.1)
    server = serve()
    with closing(sqlite3.connect(server.folder / "log.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        receipts = [server.chat().id for _ in range(5)]
        assert server.rate(id=receipts[0], score=0).status_code == 503
        monkeypatch.setattr(writer, "_MAX_BACKLOG", 0)
        server.chat()
        assert not server.health["recording"]
    monkeypatch.undo()
    assert server.rate(id=receipts[-1], score=1).is_success
    assert [served.receipt for served in server.calls] == receipts
    assert ([said.score for said in server.feedback], server.health["recording"]) == ([1], True)


def test_on_a_full_disk_it_serves_and_says_so_and_resumes(serve, monkeypatch):
    logs = []
    monkeypatch.setattr(writer, "expire", lambda log, _: logs.append(log))
    server = serve()
    receipt, [log] = server.chat().id, logs
    log.db.execute("PRAGMA max_page_count = 1")
    assert server.chat("word " * 1500).choices[0].message.content == "Hi"
    eventually(lambda: server.health.get("recording_error") == "the disk is full.")
    assert server.rate(id=receipt, comment="long " * 5000).status_code == 503
    log.db.execute("PRAGMA max_page_count = 100000")
    assert server.rate(id=server.chat("word " * 1500).id, score=1).is_success
    assert server.health == {"status": "ok", "version": "base", "recording": True}
    assert (len(server.calls), len(server.feedback)) == (2, 1)
    assert "etude_dropped_calls_total 1.0" in server.http.get("/metrics").text


def test_a_log_that_cannot_be_opened_or_is_deleted_is_made_again(serve, tmp_path):
    (tmp_path / "traffic").touch()
    server = serve()
    assert (server.chat().id is not None, server.health["recording"]) == (True, False)
    server.folder.unlink()
    for _ in range(2):
        assert server.rate(id=server.chat().id, score=1).is_success
        assert (len(server.calls), len(server.feedback)) == (1, 1)
        shutil.rmtree(server.folder)
