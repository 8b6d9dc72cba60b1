"""Whose an agent's exception is: the policy's, or the infrastructure's."""

import ast
import asyncio
import enum
import json
import logging
import re
import shlex
import shutil
import sys
from typing import Literal

import httpx2
import jsonschema
import pytest
from pydantic import BaseModel

import etude
from etude.collection import collector
from etude.runner.agent.command import CommandAgent
from etude.schema.records import Status
from tests.support.scripted import scripted
from tests.support.stage import chat, client_for, recording_gateway, run_agent

ASK = [{"role": "user", "content": 'Give the "intent" as JSON.'}]
WORDS, OBJECT = "I think it is billing", '{"intent": "pizza"}'
TASK = {"label": "billing"}
HANDLERS = {"card": print}
Intent = enum.Enum("Intent", {"card": "card"})


class Route(BaseModel):
    intent: Literal["card", "refund"]


class Result(BaseModel):
    ok: bool


@pytest.fixture
def ended(tmp_path):
    """A function from an agent, and what the policy says to it, to the rollout."""

    def run(agent, reply=WORDS, **options):
        helpers = {"critic": scripted("no idea, really", name="critic")}
        with recording_gateway(
            tmp_path / "s.db", scripted(reply), helpers, max_attempts=1
        ) as store:
            return run_agent(store, agent, task=TASK, **options)[0].rollout

    return run


def said(llm):
    return chat(llm, ASK).choices[0].message.content


def search(query):
    return []


def by_pattern(reply):
    found = re.search(r"Answer: (\w+)", reply)
    return found.group(1)


def by_unpacking(reply):
    _, label = reply.split(":")
    return label


def by_key(reply):
    fields = json.loads(reply)
    return fields["intent"]


def by_assert(reply):
    assert reply in HANDLERS


def by_own_error(reply):
    if reply.lower() not in HANDLERS:
        raise RuntimeError("no such label")


def by_two_tests(reply):
    if not (reply and reply in HANDLERS):
        raise RuntimeError("no such label")


def with_no_row(reply, row=None):
    if reply and row is None:
        raise RuntimeError("no such row")


def rewrapped(reply):
    try:
        json.loads(reply)
    except ValueError:
        raise RuntimeError("unreadable") from None


def with_bug_in_handler(reply):
    try:
        json.loads(reply)
    except ValueError:
        HANDLERS["log"]()


def with_outage_in_handler(reply):
    try:
        raise ConnectionRefusedError
    except OSError:
        json.loads(reply)


def with_empty_results(reply):
    results = search(reply)
    return results[0]


def with_no_table(reply, table=None):
    return table[reply]


def in_group(*errors):
    async def fail(reply):
        try:
            json.loads(reply)
        except ValueError as error:
            raise ExceptionGroup("tasks", [error, *errors]) from None

    return lambda reply: asyncio.run(fail(reply))


POLICYS = {
    "json": (WORDS, json.loads),
    "empty": ("", lambda reply: json.loads(reply or "")),
    "pydantic": (OBJECT, Route.model_validate_json),
    "pydantic-missing": ('{"a": 1}', lambda reply: Route(**json.loads(reply))),
    "jsonschema": (OBJECT, lambda r: jsonschema.validate(json.loads(r), {"required": ["b"]})),
    "label": (WORDS, lambda reply: HANDLERS[reply.split()[-1]]),
    "enum": (WORDS, Intent),
    "number": (WORDS, lambda reply: int(reply.split()[1])),
    "index": (WORDS, lambda reply: reply.split("Answer:")[1]),
    "list": ("[1]", lambda reply: json.loads(reply).get("intent")),
    "scalar": ("123456789012", lambda reply: json.loads(reply)["intent"]),
    "arguments": (OBJECT, lambda reply: search(**json.loads(reply))),
    "syntax": (WORDS, ast.literal_eval),
    "pattern": (WORDS, by_pattern),
    "unpacking": (WORDS, by_unpacking),
    "key": ('{"a": 1}', by_key),
    "assert": (WORDS, by_assert),
    "own": (WORDS, by_own_error),
    "two-tests": (WORDS, by_two_tests),
    "null": ('{"ok": null}', Result.model_validate_json),
    "small-number": ("7", lambda reply: Result(ok=int(reply))),
    "jsonschema-null": (
        '{"ok": null}',
        lambda reply: jsonschema.validate(json.loads(reply), Result.model_json_schema()),
    ),
    "rewrapped": (WORDS, rewrapped),
    "group": (WORDS, in_group()),
}
OTHERS = {
    "tools-json": (WORDS, lambda reply: json.loads("<html>")),
    "tools-empty": (WORDS, lambda reply: json.loads("")),
    "http-json": (WORDS, lambda reply: httpx2.Response(200, text=reply).json()),
    "tools-object": (OBJECT, lambda reply: Route(intent="tea")),
    "tasks-value": (WORDS, lambda reply: Route(intent=TASK["label"])),
    "tasks-key": (WORDS, lambda reply: reply == TASK["billing"]),
    "mistyped-key": (OBJECT, lambda reply: json.loads(reply)["intnet"]),
    "mistyped-method": (WORDS, lambda reply: reply.strp()),
    "wrong-type": (WORDS, lambda reply: reply + 1),
    "wrong-call": (WORDS, lambda reply: search(reply, depth=2)),
    "no-results": (WORDS, with_empty_results),
    "own-null": ('{"note": null}', lambda reply: Result(ok=None)),
    "own-number": ('{"count": 7}', lambda reply: Result(ok=7)),
    "no-row": (WORDS, with_no_row),
    "no-table": (WORDS, with_no_table),
    "handler": (WORDS, with_bug_in_handler),
    "outage": (WORDS, with_outage_in_handler),
    "group": (WORDS, in_group(ConnectionResetError())),
}


@pytest.mark.parametrize(("reply", "use"), POLICYS.values(), ids=POLICYS)
def test_an_exception_about_the_reply_is_the_policys_failure(ended, reply, use):
    rollout = ended(lambda llm: use(said(llm)), reply)
    assert (rollout.status, rollout.reward) == (Status.FAILED, -1), rollout.error
    assert "[policy failure" in rollout.error


@pytest.mark.parametrize(("reply", "use"), OTHERS.values(), ids=OTHERS)
def test_any_other_is_not_scored(ended, reply, use):
    rollout = ended(lambda llm: use(said(llm)), reply)
    assert (rollout.status, rollout.reward) == (Status.ERRORED, None), rollout.error
    assert "[not scored" in rollout.error


@pytest.mark.parametrize(
    ("reply", "agent", "status"),
    [
        ('{"a": 1}', lambda llm: json.loads(said(llm))["intent"], Status.FAILED),
        ('{"a": 1}', lambda llm: json.loads(said(llm))["intnet"], Status.ERRORED),
        ('{"a": 1}', lambda llm: said(llm) and HANDLERS["intent"], Status.ERRORED),
        (OBJECT, lambda llm: said(llm) and json.loads(str({}))["intent"], Status.ERRORED),
    ],
)
def test_json_in_no_variable_is_the_reply_if_that_lacks_the_key(ended, reply, agent, status):
    assert ended(agent, reply).status == status


def cut_off(llm):
    return client_for(llm).chat.completions.parse(model=llm.model, messages=ASK, max_tokens=2)


def calls_no_tool(llm):
    message = chat(llm).choices[0].message
    return message.tool_calls[0]


def takes_message_for_dict(llm):
    message = chat(llm).choices[0].message
    return message["content"]


@pytest.mark.parametrize(
    ("agent", "judge", "status"),
    [
        (lambda llm: cut_off(llm), None, Status.FAILED),
        (calls_no_tool, None, Status.FAILED),
        (takes_message_for_dict, None, Status.ERRORED),
        (lambda llm, critic: said(llm) and cut_off(critic), None, Status.ERRORED),
        (lambda llm, critic: said(llm) and calls_no_tool(critic), None, Status.ERRORED),
        (lambda llm, critic: said(llm) and json.loads(said(critic)), None, Status.ERRORED),
        (lambda llm: said(llm) and chat(llm, temperature=-1), None, Status.ERRORED),
        (lambda llm: json.loads(WORDS), None, Status.ERRORED),
        (said, lambda response: json.loads(response), Status.ERRORED),
    ],
)
def test_only_the_policys_reply_to_the_agent_counts(ended, agent, judge, status):
    assert ended(agent, judge=judge).status == status


def test_a_worker_process_sends_its_evidence(ended):
    assert ended(lambda llm: by_pattern(said(llm)), processes=1).status == Status.FAILED


PYTHON = f"""
import json, os, urllib.request as http
body = json.dumps({{"model": "m", "messages": {ASK}}}).encode()
key = {{"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}}
asked = http.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)
reply = json.load(http.urlopen(asked))["choices"][0]["message"]["content"]
"""
NODE = f"""
const answer = await fetch(process.env.OPENAI_BASE_URL + "/chat/completions", {{
  method: "POST",
  headers: {{ authorization: "Bearer " + process.env.OPENAI_API_KEY }},
  body: JSON.stringify({{ model: "m", messages: {json.dumps(ASK)} }}),
}});
const reply = (await answer.json()).choices[0].message.content;
"""


@pytest.mark.parametrize(
    ("file", "ending", "status"),
    [
        ("a.py", "json.loads(reply)", Status.FAILED),
        ("a.py", "{}[reply]", Status.FAILED),
        ("a.py", "{}['billing']", Status.ERRORED),
        ("a.py", "json.loads('[1,')", Status.ERRORED),
        ("a.mjs", "JSON.parse(reply)", Status.FAILED),
        ("a.mjs", "JSON.parse('<html>')", Status.ERRORED),
        ("a.mjs", "reply.trimm()", Status.ERRORED),
    ],
)
def test_a_commands_traceback_is_read_by_the_same_rule(ended, tmp_path, file, ending, status):
    program, start = (sys.executable, PYTHON) if file == "a.py" else (shutil.which("node"), NODE)
    if not program:
        pytest.skip("Node.js is not installed")
    (tmp_path / file).write_text(start + ending)
    rollout = ended(CommandAgent(f"{shlex.quote(program)} {file}", tmp_path))
    assert rollout.status == status, rollout.error


def test_dev_shows_each_class_and_advice_that_can_help(tiny_model, tmp_path, monkeypatch, caplog):
    def agent(text, llm):
        reply = chat(llm, max_tokens=3, temperature=0).choices[0].message.content
        return int(reply or "") if text == "parse" else 1

    monkeypatch.chdir(tmp_path)
    config = {"sampler": {"cache_mb": 4}, "collect": {"override_sampling": False}}
    tasks = [{"text": "parse"}, {"text": "parse", "n": 2}, {"text": "tie"}]
    monkeypatch.setattr(collector.log, "handlers", [caplog.handler])
    found = "\n".join(etude.dev(agent, tasks, model=tiny_model(), config=config).warnings)
    assert re.search(r"8 of 12 .*ValueError.*\[policy failure", found)
    assert "collect.override_sampling" in found
    assert "at most 3 tokens" in found
    assert not re.search(r"collect\.(temperature|max_tokens)", found)
    assert any(r.levelno == logging.WARNING and "8 of 12" in r.getMessage() for r in caplog.records)
