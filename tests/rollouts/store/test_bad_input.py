import datetime
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from etude import EtudeError, Outcome, Rules, open_store
from etude.schema.errors import InputError
from etude.schema.files import FORMAT_VERSION
from tests.rollouts.store.support import WON, begin, span

NAN = float("nan")
LOOP = {}
LOOP["self"] = LOOP

MISUSES = {
    "a task must be a dict": lambda s: s.enqueue([{}, "text"]),
    "tasks must be a list": lambda s: s.enqueue({"question": "?"}),
    "JSON can: .*set": lambda s: s.enqueue([{}, {"a": {1}}]),
    "JSON can: .*bytes": lambda s: s.enqueue([{"a": b"x"}]),
    "JSON can: .*date": lambda s: s.enqueue([{"a": datetime.date.min}]),
    "JSON can: .*SimpleNamespace": lambda s: s.enqueue([{"a": SimpleNamespace(b=1)}]),
    "JSON can: Out of range": lambda s: s.enqueue([{"a": [NAN]}]),
    "JSON can: the key 1 is not text": lambda s: s.enqueue([{"a": [{1: 2}]}]),
    "JSON can: .*surrogate": lambda s: s.enqueue([{"a": "\ud83d"}]),
    "may nest at most 64": lambda s: s.enqueue([LOOP]),
    "group_size .* not 0": lambda s: s.enqueue([{}], group_size=0),
    "group_size .* not -1": lambda s: s.enqueue([{}], group_size=-1),
    "group_size .* not 1.5": lambda s: s.enqueue([{}], group_size=1.5),
    "no split 'vall'. Did you mean 'val'": lambda s: s.enqueue([{}], split="vall"),
    "queue: .*string": lambda s: s.enqueue([{}], queue=None),
    "cannot hold this name": lambda s: s.enqueue([{}], queue="\ud83d"),
    "no resources of version 4": lambda s: s.enqueue([{}], resources=4),
    "no resources of version -1": lambda s: s.resources(-1),
    "cannot hold this name or number": lambda s: s.resources(2**70),
    "version: .*integer": lambda s: s.resources("newest"),
    "resources.prompt.*LLM.*PromptTemplate": lambda s: s.publish({"prompt": "text"}),
    "no status 'succeded'. Did you mean 'succeeded'": lambda s: s.query(status="succeded"),
    "rollout_ids must be a list": lambda s: s.wait("an-id"),
    "rollout_ids: .*list": lambda s: s.cancel("an-id"),
    "has no rollout 'nobody'": lambda s: s.wait(["nobody"]),
    "no such queue. Did you mean 'default'": lambda s: s.get(["a"], "defualt"),
    "rules: .*Rules": lambda s: s.configure(None),
    "lease: .*Lease": lambda s: s.finish("an-id", WON),
    "outcome: .*Outcome": lambda s: s.finish(s.dequeue().lease, 1.0),
    "a key of its own": lambda s: s.lease(["same", "same"], None),
    "none may be empty": lambda s: s.lease([""], None),
    "JSON can hold: .*set": lambda s: s.add_spans(s.dequeue().lease, [span("a", b={1})]),
}


@pytest.mark.parametrize("message", MISUSES)
def test_bad_input_is_refused_alike_in_process_and_over_http(local, remote, message):
    ids, refusals = local.enqueue([{}] * 2), set()
    for store in (local, remote):
        with pytest.raises(InputError, match=message) as refusal:
            MISUSES[message](store)
        refusals.add(str(refusal.value))
    assert len(refusals) == 1
    assert [rollout.rollout_id for rollout in local.query()] == ids


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (Rules, {"timeout_seconds": 0}, "timeout_seconds must be above 0"),
        (Rules, {"unresponsive_seconds": NAN}, "unresponsive_seconds must be a finite"),
        (Rules, {"max_attempts": 0}, "max_attempts must be a whole number"),
        (Rules, {"failure_reward": None}, "failure_reward must be a finite"),
        (Outcome, {"status": "done"}, "no status 'done'"),
        (Outcome, {"status": "succeeded", "reward": NAN}, "a reward must be a finite"),
        (Outcome, {"status": "succeeded", "reward": "1"}, "a reward must be a finite"),
        (Outcome, {"status": "succeeded", "metrics": {"a": NAN}}, "the metric 'a' must be"),
        (Outcome, {"status": "errored", "error": OSError()}, "its error text"),
    ],
)
def test_bad_rules_and_outcomes_are_refused_as_they_are_made(kind, fields, message):
    with pytest.raises(InputError, match=message):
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
    with pytest.raises(InputError, match="mine cannot be opened as a store"):
        open_store(path)
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_is_no_store(tmp_path):
    with pytest.raises(InputError, match="cannot be opened as a store"):
        open_store(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    open_store(path := tmp_path / "store.db").close()
    change(path, f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(InputError, match="Upgrade Etude"):
        open_store(path)


def test_a_file_that_can_no_longer_be_used_is_named(store, local):
    local.close()
    with pytest.raises(EtudeError, match=r"store\.db cannot be used"):
        begin(store)


@pytest.mark.parametrize(
    "url", ["ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "http://me:hush@127.0.0.1"]
)
def test_a_malformed_url_is_refused_without_being_shown(url):
    with pytest.raises(InputError, match="has the form http://host:4747") as refusal:
        open_store(url)
    assert "hush" not in str(refusal.value)
