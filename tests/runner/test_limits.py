import json

import openai
import pytest

import etude
from etude.runner import loop
from etude.schema.errors import TooLarge
from etude.schema.limits import MAX_NESTING, MAX_TASK_CHARACTERS
from etude.store import sqlite
from tests.support.stage import chat, run_agent

DEEP = json.loads('{"a":' * (MAX_NESTING + 1) + "1" + "}" * (MAX_NESTING + 1))


@pytest.mark.parametrize("make_span", ["trace", "reward"])
def test_too_many_spans_fail_their_own_attempt_only(staged, monkeypatch, make_span):
    for module in (loop, sqlite):
        monkeypatch.setattr(module, "MAX_SPANS", 5)

    def agent(task):
        for _ in range(5 + task["n"]):
            etude.emit_reward(1) if make_span == "reward" else etude.trace("step")(int)()
        return 1.0

    within, past = (transcript.rollout for transcript in run_agent(staged, agent, 2))
    assert (within.status, past.status, past.reward) == ("succeeded", "errored", None)
    assert "spans and step rewards" in past.error


def test_a_request_that_nests_too_deeply_is_refused(served):
    with pytest.raises(openai.BadRequestError, match=" 64 "):
        chat(served, metadata=DEEP)


def test_the_store_holds_tasks_to_the_limits_of_a_file(tmp_path):
    with etude.open_store(tmp_path / "store.db") as store:
        for task in (DEEP, {"a": "x" * MAX_TASK_CHARACTERS}):
            with pytest.raises(TooLarge):
                store.enqueue([task])
