"""`etude serve --record` as a process of its own, in a project that has no run."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import httpx2
import pytest

from etude.traffic.log import TrafficLog
from tests.support.calls import HELLO
from tests.support.serving import eventually
from tests.support.talker import talking

KILLS = int(os.environ.get("ETUDE_TEST_KILLS", 3))
SERVE = [sys.executable, "-c", "from etude.cli.main import main; main()", "serve", "--port=0"]


@pytest.fixture
def root(tmp_path):
    """A traffic project whose model is an endpoint, so that a server starts without torch."""
    with talking(str.upper) as talker:
        params = {"task": "traffic", "sampler": {"preset": "openai", **talker.endpoint}}
        params |= {"algorithm": "baseline", "versions": {"v1": {"from": "v0"}}}
        params |= {"resources": {"prompt": {"template": "Be brief."}}}
        shutil.copytree(Path(__file__).parents[2] / "conf", tmp_path / "conf")
        (tmp_path / "params.yaml").write_text(json.dumps(params))
        yield tmp_path


@contextmanager
def started(root, *arguments):
    # Nobody reads its request log, which must not stop it.
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*SERVE, *arguments], cwd=root, **pipes) as server:
        try:
            line = server.stderr.readline()
            assert " is at " in line
            yield server, line.split()[-1]
        finally:
            server.kill()


def test_a_traffic_project_serves_its_base_until_there_is_a_champion(root):
    with started(root) as (server, url), httpx2.Client(base_url=url, trust_env=False) as http:
        reply = http.post("chat/completions", json={"messages": HELLO}).json()
        assert http.get("resources").json()["prompt"]["template"] == "Be brief."
        server.terminate()
        assert server.wait() == 0
    said = reply["choices"][0]["message"]["content"]
    assert (said, reply["system_fingerprint"]) == ("HELLO", "base")
    assert not (root / "traffic").exists()


def test_acknowledged_feedback_is_there_once_however_often_the_server_is_killed(root):
    numbers, acknowledged, unanswered, receipts = count(), [], [], []

    def rate(http, body):
        headers = {"Idempotency-Key": body["comment"]}
        try:
            assert http.post("feedback", json=body, headers=headers).status_code == 200
        except httpx2.TransportError:
            unanswered.append(body)
            raise
        acknowledged.append(body["comment"])

    def work(url, retries):
        with httpx2.Client(base_url=url, trust_env=False, timeout=60) as http:
            try:
                while retries:
                    rate(http, retries.pop())
                while True:
                    reply = http.post("chat/completions", json={"messages": HELLO}).json()
                    rate(http, {"id": reply["id"], "score": 1, "comment": str(next(numbers))})
                    receipts.append(reply["id"])
                    for _ in range(3):
                        rate(http, {"id": reply["id"], "comment": str(next(numbers))})
            except httpx2.TransportError:
                unanswered.extend(retries)

    for _ in range(KILLS):
        retries, unanswered[:], goal = unanswered[:], [], len(acknowledged) + 40
        with ThreadPoolExecutor(8) as pool, started(root, "--record", "--version=base") as (_, url):
            clients = [pool.submit(work, url, retries[n::8]) for n in range(8)]
            eventually(lambda: len(acknowledged) >= goal)  # noqa: B023
            time.sleep(random.random() / 20)
        for client in clients:
            client.result()
    with TrafficLog(root / "traffic") as log:
        assert log.db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        stored = [said.comment for said in log.feedback()]
        assert all(map(log.has, receipts))
    print(f"{len(acknowledged)} acknowledged, {len(stored)} stored, {KILLS} kills")
    assert len(stored) == len(set(stored))
    assert set(acknowledged) <= set(stored) <= {*acknowledged, *(b["comment"] for b in unanswered)}
