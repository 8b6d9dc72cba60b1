"""Two nights of a tiny model, and then a search of every file for what was erased."""

import gzip
import socket
import sqlite3
from contextlib import closing, suppress

import httpx2
import pyarrow.parquet as pq
import pytest
from dvc.repo import Repo
from tokenizers import Tokenizer

from etude.cli import champion, commands, serve
from etude.cli import traffic as command
from etude.history.folder import History
from etude.production import erasure
from etude.schema.errors import Outage
from etude.schema.tables import are_whole
from etude.schema.version import Version, is_intact
from etude.tracking import connection
from etude.tracking.mirror import TrackingTarget
from etude.utils.http import address_of
from tests.support.marked_traffic import USERS, add_day, learn_from_traffic, marker
from tests.support.scripted import PATIENCE

ERASED = [users[0] for users in USERS.values()]


def night(project):
    project.run_all()
    with Repo(str(project.root)) as repo:
        repo.commit(force=True)
    project.commit()


def content_of(file, tokenizer):
    """Its bytes, and whatever they hold in any form that a search of them would miss."""
    raw, inside = file.read_bytes(), []
    if raw.startswith(b"PAR1"):
        for name, column in pq.read_table(file).to_pydict().items():
            inside += map(tokenizer.decode, column) if "_ids" in name else map(str, column)
    elif raw.startswith(b"SQLite format"):
        with closing(sqlite3.connect(file)) as db:
            inside += db.iterdump()
    with suppress(gzip.BadGzipFile):
        raw += gzip.decompress(raw)
    return raw + "\n".join(inside).encode(errors="replace")


def holders(project, *texts):
    tokenizer = Tokenizer.from_file(f"{project.params['model']['path']}/tokenizer.json")
    files = sorted(filter(lambda path: path.is_file(), project.root.rglob("*")))
    contents = {str(f.relative_to(project.root)): content_of(f, tokenizer) for f in files}
    return [name for name, found in contents.items() if any(t.encode() in found for t in texts)]


def trace_count(project):
    client = connection.connect(TrackingTarget.of(project.files).uri)
    experiment = client.get_experiment_by_name("etude").experiment_id
    return len(client.search_traces(locations=[experiment], include_spans=False))


def version_that_answers(project, name, monkeypatch):
    """Runs `etude serve` for one request."""
    listener, replies = socket.create_server(("127.0.0.1", 0)), []

    def ask(*_):
        url, body = f"{address_of(listener)}/v1/completions", {"prompt": "a", "max_tokens": 1}
        replies.append(httpx2.post(url, json=body, timeout=PATIENCE, trust_env=False))

    with monkeypatch.context() as once:
        once.setattr(serve, "listening", lambda *_: listener)
        once.setattr(serve, "wait", ask)
        once.setattr(serve.CanaryWatch, "start", lambda _: None)
        once.setattr(serve.ChampionFollower, "follow", ask)
        serve.run(name, project.root, None, 0, record=False)
    return replies[0].raise_for_status().headers["x-etude-version"]


def test_expiry_and_erasure_leave_no_text_and_a_project_that_works(
    project, byte_model, monkeypatch, capsys
):
    monkeypatch.chdir(project.root)
    learn_from_traffic(project, byte_model())
    project.commit()
    add_day(project, 9)
    night(project)
    champion.promote(project.root)
    project.set(start="champion", traffic={"keep_days": 5})
    add_day(project, 2)
    add_day(project, 1)
    night(project)
    history, markers = History.of(project.files), [*map(marker, ERASED)]

    expired = [f"{marker(user)}9" for users in USERS.values() for user in users]
    assert {"mlflow.db", ".dvc", "history"} <= {f.split("/")[0] for f in holders(project, *expired)}
    run = project.snapshot()
    commands.gc(None, dry_run=False)
    assert project.snapshot() == run
    # The backup is an output of the last run, and so goes with the next.
    backup = {content for name, content in run.items() if name.startswith("runs/_history")}
    assert {(project.root / name).read_bytes() for name in holders(project, *expired)} <= backup

    before, traces = holders(project, *markers), trace_count(project)
    places = ["traffic/", ".dvc/cache", "mlflow.db", "report/index", "history/records"]
    places += ["history/versions", "history/evaluations", "runs/_history", "runs/test"]
    places += ["runs/_tasks/traffic", "runs/v1/samples/samples", "runs/v1/samples/messages"]
    assert [place for place in places if not any(f.startswith(place) for f in before)] == []
    with monkeypatch.context() as outage, pytest.raises(Outage):
        outage.setattr(erasure, "delete_emptied", lambda _: 1 / 0)
        command.run("erase", ERASED[0], project.root)
    assert holders(project, markers[0]) == ["mlflow.db"]
    capsys.readouterr()
    said = []
    for user in ERASED:
        command.run("erase", user, project.root)
        said.append(capsys.readouterr().out)
    champion.promote(project.root)
    answered_by = [version_that_answers(project, name, monkeypatch) for name in (None, "champion")]
    assert holders(project, *markers) == []
    assert 0 < trace_count(project) < traces
    assert "traffic/log.db" in holders(project, marker(USERS["train"][1]))
    evidence = history.champion.evidence
    assert are_whole(evidence) and pq.read_table(evidence / "calls.parquet").num_rows == 10

    trained = [Version.read(project.files.checkpoint(name)).id for name in ("v0", "v1")]
    assert [[version in text for version in trained] for text in said] == [
        [True, True],
        [False, False],
        [False, False],
    ]
    assert answered_by == [trained[1]] * 2
    assert history.champion.is_whole and is_intact(project.files.checkpoint("v1"))
    champion.rollback(project.root)
    assert history.champion.card.id == trained[0]
    night(project)
    assert holders(project, *markers) == []
    page = (project.root / "report/index.html").read_text()
    assert f"&lt;script&gt;{marker(USERS['train'][1])}1" in page and "<script" not in page
    assert not any(marker(user) in page for user in USERS["test"])
    client = connection.connect(TrackingTarget.of(project.files).uri)
    metrics = client.get_run(project.json("report/mlflow.json")["run_id"]).data.metrics
    assert metrics["traffic/calls"] == 30 and metrics["traffic/by_day/score"] == 0.8
