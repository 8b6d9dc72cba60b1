"""Logs, batch files and examples become calls, and tables become feedback on them."""

import json
import time

import pandas as pd
import pytest

from etude.cli.main import main
from etude.config.settings import TrafficSettings
from etude.gateway.apis.chat import ChatRequest
from etude.gateway.apis.messages import MessagesRequest
from etude.gateway.apis.responses import ResponseRequest
from etude.gateway.state import ResponseStore
from etude.importing.columns import read_time
from etude.importing.entries import Reason, Skip
from etude.importing.scores import Scale
from etude.schema.errors import InvalidCode
from etude.schema.messages import AssistantMessage, ToolCall
from etude.schema.queries import Reply
from etude.traffic.cut import find_cut
from etude.traffic.episodes import read_episodes
from etude.traffic.erasure import compact, erase

NOON = 1_768_478_400  # 2026-01-15 12:00 UTC
RULE, ASK = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Dim it"}
SCHEMA = {"type": "object", "properties": {"level": {"type": "integer"}}}
DIM = {"name": "dim", "parameters": SCHEMA}
SAID = AssistantMessage("At once.", tool_calls=[ToolCall("call_1", "dim", '{"level": 3}')])
REQUESTS = {
    ChatRequest: {"messages": [RULE, ASK], "tools": [{"type": "function", "function": DIM}]},
    ResponseRequest: {
        "instructions": "Be brief.",
        "input": "Dim it",
        "tools": [{"type": "function", **DIM}],
    },
    MessagesRequest: {
        "system": "Be brief.",
        "messages": [ASK],
        "tools": [{"name": "dim", "input_schema": SCHEMA}],
    },
}


def says(text):
    return {"role": "assistant", "content": text}


def logged(name, question="Hi", reply="Hello", **more):
    request = {"model": "gpt-4o", "messages": [{"role": "user", "content": question}]}
    response = {"id": name, "choices": [{"message": says(reply), "finish_reason": "stop"}]}
    return {"request": request, "response": response, **more}


@pytest.mark.parametrize("form", ["objects", "texts", "events", "chunks"])
@pytest.mark.parametrize("api", REQUESTS)
def test_every_api_gives_the_same_call(site, api, form):
    (request := api.model_validate(body := REQUESTS[api])).recall(ResponseStore().of(""))
    writer = request.writer("big")
    reply = Reply(SAID, "tool_calls", {}, 9, 4, [], [], [])
    events = "".join([*writer.begin(), *writer.more(0, AssistantMessage("At "))])
    events += "".join([*writer.more(0, AssistantMessage("once.")), *writer.end([reply])])
    chunks = [json.loads(line[6:]) for line in events.splitlines() if line.startswith("data: {")]
    row = {
        "objects": {"request": body, "response": writer.whole([reply])},
        "texts": {
            "requestBody": json.dumps(body),
            "responseBody": json.dumps(writer.whole([reply])),
        },
        "events": {"request": {"body": body}, "response": {"status": 200, "body": events}},
        "chunks": {"kwargs": body, "chunks": chunks},
    }[form]
    summary = site.take(site.file(row | {"user_id": "ada", "sessionId": 7, "ts": NOON * 1000}))
    assert not summary.left
    [served] = site.calls
    call = served.call
    assert (call.messages, call.response) == ([RULE, ASK], SAID.to_json())
    assert call.tools == [{"type": "function", "function": DIM}]
    assert (served.receipt, served.user, served.session) == (writer.id, "ada", "7")
    assert (served.version, call.started_at, call.weights_id) == ("imported:big", NOON, "")
    assert not (call.trainable or call.prompt_ids or call.completion_ids or call.logprobs)


def test_a_flat_log_keeps_its_schema_and_its_thumb(site):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    row = {"messages": [ASK], "response_format": form, "response": '{"level": 3}', "thumb": "👎"}
    pd.DataFrame([row]).to_csv(path := site.root / "log.csv", index=False)
    site.take(path)
    [served] = site.calls
    assert (served.call.response_format, served.call.response) == (form, says('{"level": 3}'))
    assert site.scores == {served.receipt: 0}


def test_a_prefill_is_the_start_of_the_reply(site):
    response = {"content": [{"type": "text", "text": "3}"}], "stop_reason": "end_turn"}
    site.take(site.file({"request": {"messages": [ASK, says('{"to":')]}, "response": response}))
    [served] = site.calls
    assert (served.call.messages, served.call.response) == ([ASK], says('{"to":3}'))
    assert served.options == {"prefill": '{"to":'}


def test_a_chained_response_has_the_conversation_so_far(site):
    def turn(name, text, **more):
        item = {"type": "message", **says([{"type": "output_text", "text": text.upper()}])}
        return {"request": {"input": text, **more}, "response": {"id": name, "output": [item]}}

    lost = turn("r3", "c", previous_response_id="gone")
    summary = site.take(
        site.file(turn("r1", "a"), turn("r2", "b", previous_response_id="r1"), lost)
    )
    assert [message["content"] for message in site.calls[1].call.messages] == ["a", "A", "b"]
    assert summary.left == {Reason.NO_HISTORY: 1}


def test_each_row_is_taken_or_left_for_a_reason(site):
    cut = json.dumps(logged("chatcmpl-3")["response"])[:40]
    path = site.file(
        '{"request": {"mess',
        logged("a"),
        logged("b") | {"response": {"error": {"message": "busy"}}},
        logged("c") | {"response": cut},
        {"request": {"messages": 5}, "response": "x"},
        {"colour": "red"},
        logged("d", timestamp="01/02/2026"),
        logged("e", question="\ud83d"),
        logged("f", question="BYTE"),
        logged("g"),
    )
    path.write_bytes(path.read_bytes().replace(b"BYTE", b"\xff"))
    summary = site.take(path)
    assert [served.receipt for served in site.calls] == ["a", "g"]
    others = dict.fromkeys([Reason.FAILED, Reason.UNKNOWN_FORM, Reason.BAD_TIME], 1)
    assert (summary.rows, summary.left) == (10, {Reason.MALFORMED: 5} | others)
    assert summary.first[Reason.FAILED][0].place == f"{path}, line 3"


@pytest.mark.parametrize(
    "given",
    [
        *(NOON, f"{NOON}000", NOON * 10**9, "2026-01-15T12:00:00Z", "2026-01-15 13:00:00+01:00"),
        *("Thu, 15 Jan 2026 12:00:00 GMT", "1/15/2026 12:00 PM", "15.01.2026 12:00"),
    ],
)
def test_times_in_the_usual_forms(given):
    assert read_time(given) == NOON


@pytest.mark.parametrize("given", ["01/02/2026", "12:30", "46037.5", "15 Jan 2026 12:00 CST", "x"])
def test_an_unclear_time_is_not_guessed(given):
    with pytest.raises(Skip):
        read_time(given)


def test_importing_twice_adds_nothing_in_either_order(site):
    log = site.file(
        logged("a", request_id=17), logged(None, "No id", score=1), logged("c", session="s")
    )
    thumbs = site.table("id,session,thumb", "17,,up", "17,,down", ",s,up")
    first, second = site.take(thumbs, log), site.take(log, thumbs)
    assert (first.calls, first.feedback, second.calls, second.feedback) == (3, 3, 0, 0)
    assert site.scores == {"a": 0, "s": 1, site.calls[1].receipt: 1}


def test_early_feedback_is_imported_again_and_the_last_file_wins(site):
    up = site.table("id,score", "a,1")
    assert site.take(up).left == {Reason.UNKNOWN_ID: 1}
    site.take(site.file(logged("a"), logged("b")))
    longer = site.table("id,score", "a,1", "b,1")
    files = [up, longer, site.table("id,score", "a,0"), up, site.table("id,liked", "a,yes")]
    steps = [(site.take(path).feedback, site.scores["a"]) for path in files]
    assert steps == [(1, 1), (1, 1), (1, 0), (0, 0), (1, 1)]


def test_two_calls_with_one_id_are_both_kept_and_neither_is_rated(site):
    paths = site.file(logged("1", "One")), site.file(logged("1", "Other"))
    assert [site.take(path).calls for path in paths * 2] == [1, 1, 0, 0]
    assert site.take(site.table("id,score", "1,1")).left == {Reason.AMBIGUOUS_ID: 1}


@pytest.mark.parametrize(
    ("column", "values", "scale", "expected"),
    [
        ("score", ["0.25", "1"], None, [0.25, 1]),
        ("vote", ["-1", "+1"], None, [0, 1]),
        ("feedback", ["Thumbs down", "TRUE"], None, [0, 1]),
        ("rating", ["1", "4"], "1-5", [0, 0.75]),
        ("rating", ["1", "4"], None, []),
        ("rating", ["1", "1"], None, []),
        ("score", ["0", "1"], "1-5", []),
        ("score", ["-1", "0"], None, []),
    ],
)
def test_a_scale_is_never_guessed(site, column, values, scale, expected):
    table = site.table(f"response_id,{column}", f"a,{values[0]}", f"b,{values[1]}")
    summary = site.take(
        site.file(logged("a"), logged("b")), table, scale=scale and Scale.parse(scale)
    )
    assert list(site.scores.values()) == expected
    assert summary.left == ({} if expected else {Reason.NEEDS_SCALE: 2})


def test_a_table_has_corrections_and_comments(site):
    table = site.table("id,question,answer,correction,comment", "17,Hi,Hello,Good day,too casual")
    row = logged("a", request_id=17)
    row["request"]["messages"].insert(0, RULE)
    site.take(table, site.file(row))
    [given] = site.feedback
    assert (given.receipt, given.correction, given.comment) == ("a", says("Good day"), "too casual")
    assert [served.call.messages[0] for served in site.calls] == [RULE]


@pytest.mark.parametrize("order", [1, -1])
def test_a_batch_is_joined_by_custom_id(site, order):
    rows = {name: logged(f"chatcmpl-{name}", name, name.upper()) for name in "abc"}
    asked = [
        {"custom_id": n, "url": "/v1/chat/completions", "body": r["request"]}
        for n, r in rows.items()
    ]
    body = {"status_code": 200, "request_id": "req_1", "body": rows["b"]["response"]}
    answered = [
        {"id": "batch_req_1", "custom_id": "b", "response": body, "error": None},
        {"id": "batch_req_2", "custom_id": "a", "response": None, "error": {"message": "expired"}},
    ]
    summary = site.take(*[site.file(*asked), site.file(*answered)][::order])
    [served] = site.calls
    assert (served.call.messages[0]["content"], served.call.response) == ("b", says("B"))
    assert summary.left == {Reason.FAILED: 1, Reason.NO_PARTNER: 1}
    site.take(site.table("custom_id,score", "b,1"))
    assert site.scores == {"chatcmpl-b": 1}


def test_examples_are_rated_and_a_log_is_not(site):
    sides = {"preferred_output": [says("best")], "non_preferred_output": [says("worst")]}
    path = site.file(
        {"messages": [ASK, says("context") | {"weight": 0}, ASK, says("one"), ASK, says("two")]},
        {"input": {"messages": [ASK]}, **sides},
        {"prompt": "q", "completion": "liked", "label": True},
        {"prompt": [ASK], "completion": [says("avoid")], "label": False},
        {"timestamp": NOON, "prompt": "q", "completion": "logged"},
        {"timestamp": NOON, "messages": [ASK, says("scored")], "score": 0.25},
    )
    assert not site.take(path).left
    by_text = {served.call.response["content"]: served for served in site.calls}
    assert {text: site.scores.get(served.receipt) for text, served in by_text.items()} == {
        **{"one": 1, "two": 1, "best": 1, "worst": 0, "liked": 1, "avoid": 0},
        **{"logged": None, "scored": 0.25},
    }
    assert by_text["one"].voter == by_text["two"].voter
    assert by_text["best"].voter == by_text["worst"].voter


def test_an_undated_call_has_waited_and_has_not_expired(site):
    summary = site.take(site.file(logged("a"), logged("old", at=1e9)), wait_hours=24, keep_days=2)
    [served] = site.calls
    assert 24 < (time.time() - served.call.started_at) / 3600 < 25
    assert summary.left == {Reason.NOT_KEPT: 1}


def test_the_next_snapshot_has_what_was_imported(site):
    site.take(site.file(logged("a", score=0.25), logged("b")))
    with site.log() as log:
        rows = list(read_episodes(log, find_cut(log, TrafficSettings()), {}))
    assert [(row.version, row.score) for row in rows] == [
        ("imported:gpt-4o", score) for score in (0.25, None)
    ]


def test_keys_and_redacted_text_never_reach_the_disk(site, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "hush1234hush5678hush")
    (site.root / "scrub.py").write_text("def scrub(text): return text.replace('Lovelace', 'X')")
    metadata = {"plan": "pro", "user_api_key": "hush-1", "via": "Bearer hush0123456789abcdef"}
    row = logged("a", "I am Lovelace, hush1234hush5678hush", metadata=metadata, comment="Lovelace!")
    row["request"] |= {"api_key": "hush-2", "extra_headers": {"Authorization": "Bearer hush-3"}}
    site.take(site.file(row | {"headers": {"x-api-key": "hush-4"}}), redact="scrub.py:scrub")
    assert (site.calls[0].metadata, site.feedback[0].comment) == ({"plan": "pro"}, "X!")
    assert b"hush" not in site.stored_bytes()
    assert b"Lovelace" not in site.stored_bytes()


def test_an_erased_user_does_not_come_back(site):
    first = site.file(logged("a", "private", user="ada", session="s", at=NOON))
    site.take(first)
    with site.log() as log:
        erase(log, "ada")
        compact(log)
    undated = site.file(logged("b", "private", user="ada", comment="private"))
    table = site.table("id,session,comment", "a,,private", ",s,private")
    summary = site.take(first, undated, table, wait_hours=0)
    assert summary.left == {Reason.NOT_KEPT: 2, Reason.UNKNOWN_ID: 2}
    assert b"private" not in site.stored_bytes()


def test_a_failing_hook_stops_the_import(site):
    (site.root / "broken.py").write_text("def scrub(text): return None")
    with pytest.raises(InvalidCode):
        site.take(site.file(logged("a")), redact="broken.py:scrub")
    assert not site.calls


def test_the_command_reports_and_refuses_an_unclear_scale(site, capfd):
    (site.root / "params.yaml").write_text("task: traffic\nversions: {v1: {from: v0}}\n")
    files = site.file(logged("a"), "oops"), site.table("id,rating", "a,4")
    command = ["import", *map(str, files), "--project", str(site.root)]
    with pytest.raises(SystemExit, match="2"):
        main(command)
    said = capfd.readouterr()
    assert "Calls taken: 1" in said.out
    assert f"{files[0]}, line 2" in said.out
    assert "--scale" in said.err
    main([*command, "--scale", "1-5"])
    assert site.scores == {"a": 0.75}


def test_what_stands_for_an_empty_cell_is_neither_a_correction_nor_a_time(site):
    rows = [f"{n},Hi {n},Hello,1,{cell}," for n, cell in enumerate(["N/A", "#N/A", " - ", "No"])]
    rows += [f"{year},Hi,Hello,1,,{year}-01-01T00:00:00Z" for year in ("0001", "9999")]
    summary = site.take(site.table("id,prompt,response,score,correction,timestamp", *rows))
    assert (summary.feedback, summary.left) == (4, {Reason.BAD_TIME: 2})
    assert [said.correction["content"] for said in site.feedback if said.correction] == ["No"]
