"""A canary from the pipeline to its verdict, with real servers and weights and nobody watching."""

import itertools
import json
import subprocess
from contextlib import contextmanager

import httpx2
import pytest

from etude.cli.main import main
from tests.gate.test_commands import NOTE_DEPLOYMENT
from tests.support.processes import wait_until


@contextmanager
def serving(project):
    """Its client. The server ends by `kill -9`."""
    command = ["etude", "serve", "--record", "--port", "0"]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=project.environment(), **streams) as server:
        try:
            url = next(line for line in server.stderr if " is at " in line).split()[-1]
            with httpx2.Client(base_url=url[:-3], trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.kill()


def visit(client, user, likes_digits):
    """A user who judges the text, and knows nothing of versions. It gives the one that they met."""
    body = {"model": "any", "messages": [{"role": "user", "content": "val 1"}], "user": user}
    reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    score = reply["choices"][0]["message"]["content"].isdigit() == likes_digits
    client.post("/v1/feedback", json={"id": reply["id"], "score": score}).raise_for_status()
    return reply["system_fingerprint"]


@pytest.mark.parametrize("is_good", [True, False])
def test_users_decide_about_a_version_that_passed_and_a_kill_changes_nothing(
    waiting, webhook, is_good
):
    canary = {"share": 0.5, "wait_hours": 0}
    hooks = {"webhook": webhook.url, "on_promote": NOTE_DEPLOYMENT}
    waiting.set(gate={"promote": "auto", "canary": canary, **hooks})
    decision, users = waiting.run(), map(str, itertools.count())
    assert (decision.outcome, waiting.champion) == ("passed", None)
    candidate, before = decision.version_id, decision.lineage.parent
    with serving(waiting) as client:
        met = {user: visit(client, user, is_good) for user in itertools.islice(users, 4)}
    assert waiting.kinds[-1] == "canary_started"
    with serving(waiting) as client:
        assert {user: visit(client, user, is_good) for user in met} == met
        wait_until(lambda: client.get("/health").json()["canary"].get("trail", [])[3:])
        while "canary" in client.get("/health").json():
            met[user] = visit(client, user := next(users), is_good)
            assert len(met) < 2000
        assert set(met.values()) == {before, candidate}
        after = {visit(client, user, is_good) for user in [*met][:8]}
        assert after == {client.get("/health").json()["version"]}
        assert after == {candidate if is_good else before}
        wait_until(lambda: "published" in waiting.history.local)
    ending = "promoted" if is_good else "canary_rolled_back"
    assert [post["event"] for post in webhook.posts] == ["canary_started", ending]
    evidence = webhook.posts[-1]["evidence"]
    assert evidence["score"] == {"champion": float(not is_good), "canary": float(is_good)}
    assert (waiting.root / "deployed").exists() == is_good
    page = (waiting.root / "report/index.html").read_text()
    assert waiting.history.events()[-1].detail["reason"].partition(":")[0] in page
    waiting.run()
    assert waiting.kinds[-2:] == ["canary_started", ending]
    assert json.loads((waiting.root / "runs/_history/events.json").read_text())["events"][3:]


def test_a_person_can_end_a_canary_either_way(waiting, capfd):
    waiting.set(gate={"promote": "auto", "canary": {}})
    first = waiting.run().version_id
    assert "v1 is a canary for 10% of the users" in capfd.readouterr().out
    main(["promote"])
    waiting.prefer("abcdefghij")
    waiting.run()
    main(["rollback"])
    assert "v1 was rolled back as a canary, since you asked" in capfd.readouterr().out
    waiting.run()
    assert (waiting.champion, waiting.kinds[-1]) == (first, "canary_rolled_back")
    with pytest.raises(SystemExit):
        main(["promote"])
    assert "you asked for that" in capfd.readouterr().err
