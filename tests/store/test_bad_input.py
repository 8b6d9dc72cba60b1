import datetime
import re
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from etude import Outcome, Rules, open_store
from etude.schema.errors import (
    Inaccessible,
    InvalidValue,
    NewerFormat,
    NotFound,
    ServiceFailed,
    TooLarge,
    UnknownName,
)
from etude.schema.files import FORMAT_VERSION
from tests.store.support import WON, begin, span

NAN = float("nan")
LOOP = {}
LOOP["self"] = LOOP

MISUSES = [
    (InvalidValue, "task .*dict.*'text'", lambda s: s.enqueue([{}, "text"])),
    (InvalidValue, "tasks .*list", lambda s: s.enqueue({"question": "?"})),
    (InvalidValue, "JSON.*set", lambda s: s.enqueue([{}, {"a": {1}}])),
    (InvalidValue, "JSON.*bytes", lambda s: s.enqueue([{"a": b"x"}])),
    (InvalidValue, "JSON.*date", lambda s: s.enqueue([{"a": datetime.date.min}])),
    (InvalidValue, "JSON.*SimpleNamespace", lambda s: s.enqueue([{"a": SimpleNamespace(b=1)}])),
    (InvalidValue, "JSON.*Out of range", lambda s: s.enqueue([{"a": [NAN]}])),
    (InvalidValue, "JSON.*key 1", lambda s: s.enqueue([{"a": [{1: 2}]}])),
    (InvalidValue, "JSON.*surrogate", lambda s: s.enqueue([{"a": "\ud83d"}])),
    (TooLarge, r"\b64\b", lambda s: s.enqueue([LOOP])),
    (InvalidValue, "group_size .* 0", lambda s: s.enqueue([{}], group_size=0)),
    (InvalidValue, "group_size .* -1", lambda s: s.enqueue([{}], group_size=-1)),
    (InvalidValue, "group_size .* 1.5", lambda s: s.enqueue([{}], group_size=1.5)),
    (UnknownName, "'vall'.*'val'", lambda s: s.enqueue([{}], split="vall")),
    (InvalidValue, "queue: .*string", lambda s: s.enqueue([{}], queue=None)),
    (InvalidValue, "surrogates not allowed", lambda s: s.enqueue([{}], queue="\ud83d")),
    (NotFound, "version 4", lambda s: s.enqueue([{}], resources=4)),
    (NotFound, "version -1", lambda s: s.resources(-1)),
    (InvalidValue, "SQLite INTEGER", lambda s: s.resources(2**70)),
    (InvalidValue, "version: .*integer", lambda s: s.resources("newest")),
    (
        InvalidValue,
        "resources.prompt.*LLM.*PromptTemplate",
        lambda s: s.publish({"prompt": "text"}),
    ),
    (UnknownName, "'succeded'.*'succeeded'", lambda s: s.query(status="succeded")),
    (InvalidValue, r"rollout_ids .*\['an-id'\]", lambda s: s.wait("an-id")),
    (InvalidValue, "rollout_ids: .*list", lambda s: s.cancel("an-id")),
    (NotFound, "'nobody'", lambda s: s.wait(["nobody"])),
    (NotFound, "'defualt'.*'default'", lambda s: s.get(["a"], "defualt")),
    (InvalidValue, "rules: .*Rules", lambda s: s.configure(None)),
    (InvalidValue, "lease: .*Lease", lambda s: s.finish("an-id", WON)),
    (InvalidValue, "outcome: .*Outcome", lambda s: s.finish(s.dequeue().lease, 1.0)),
    (InvalidValue, "key", lambda s: s.lease(["same", "same"], None)),
    (InvalidValue, "key.*empty", lambda s: s.lease([""], None)),
    (InvalidValue, "JSON.*: .*set", lambda s: s.add_spans(s.dequeue().lease, [span("a", b={1})])),
]


@pytest.mark.parametrize(("kind", "facts", "misuse"), MISUSES)
def test_bad_input_is_refused_alike_in_process_and_over_http(local, remote, kind, facts, misuse):
    ids, refusals = local.enqueue([{}] * 2), set()
    for store in (local, remote):
        with pytest.raises(kind, match=facts) as refusal:
            misuse(store)
        refusals.add((refusal.value.code, str(refusal.value)))
    assert len(refusals) == 1
    assert [rollout.rollout_id for rollout in local.query()] == ids


@pytest.mark.parametrize(
    ("kind", "fields", "cause", "message"),
    [
        (Rules, {"timeout_seconds": 0}, InvalidValue, r"timeout_seconds .* 0\."),
        (Rules, {"unresponsive_seconds": NAN}, InvalidValue, "unresponsive_seconds .*nan"),
        (Rules, {"max_attempts": 0}, InvalidValue, r"max_attempts .* 0\."),
        (Rules, {"failure_reward": None}, InvalidValue, "failure_reward .*None"),
        (Outcome, {"status": "done"}, UnknownName, "status 'done'"),
        (Outcome, {"status": "succeeded", "reward": NAN}, InvalidValue, "reward .*nan"),
        (Outcome, {"status": "succeeded", "reward": "1"}, InvalidValue, "reward .*'1'"),
        (Outcome, {"status": "succeeded", "metrics": {"a": NAN}}, InvalidValue, "metric 'a'"),
        (Outcome, {"status": "errored", "error": OSError()}, InvalidValue, "error"),
    ],
)
def test_bad_rules_and_outcomes_are_refused_as_they_are_made(kind, fields, cause, message):
    with pytest.raises(cause, match=message):
        kind(**fields)


def change(path, statement):
    with closing(sqlite3.connect(path)) as db:
        db.execute(statement)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("question,answer\n" * 100),
        lambda path: change(path, "CREATE TABLE rollouts (id)"),
    ],
    ids=["text", "database"],
)
def test_a_file_that_is_no_store_is_refused_and_left_as_it_was(tmp_path, write):
    write(path := tmp_path / "mine")
    before = path.read_bytes(), path.stat().st_mtime_ns
    with pytest.raises(Inaccessible, match=r"\bmine\b"):
        open_store(path)
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_is_no_store(tmp_path):
    with pytest.raises(Inaccessible, match=re.escape(str(tmp_path))):
        open_store(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    open_store(path := tmp_path / "store.db").close()
    change(path, f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(NewerFormat):
        open_store(path)


def test_a_file_that_can_no_longer_be_used_is_named(store, local):
    local.close()
    with pytest.raises(ServiceFailed, match=r"store\.db"):
        begin(store)


@pytest.mark.parametrize(
    "url", ["ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "http://me:hush@127.0.0.1"]
)
def test_a_malformed_url_is_refused_without_being_shown(url):
    with pytest.raises(InvalidValue, match="http://host:4747") as refusal:
        open_store(url)
    assert "hush" not in str(refusal.value)
