"""Servers that share only `traffic.url`, here a folder. tests/cluster has real buckets."""

import sqlite3
import time
from contextlib import closing

import pytest
from pydantic import ValidationError

from etude.config.settings import TrafficSettings
from etude.production.freezing import refresh_log
from etude.schema.layout import Project
from etude.traffic import bucket, syncing
from etude.traffic.log import TrafficLog
from tests.support.serving import bytes_in, check_merging_and_erasure


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(syncing, "SEND_SECONDS", 0.05)
    monkeypatch.setattr(syncing, "_UPKEEP_SECONDS", 0.1)


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "bucket")


def fetched(root, url, **settings):
    refresh_log(Project(root), TrafficSettings(url=url, **settings))
    with TrafficLog(root / "traffic") as log:
        return log.counts()


def test_logs_merge_once_and_an_erasure_reaches_them_all(tmp_path, url):
    check_merging_and_erasure(tmp_path, url)


def test_feedback_is_not_acknowledged_until_the_bucket_has_it(serve, tmp_path, url):
    (blocker := tmp_path / "bucket").touch()
    server = serve(url=url)
    receipt = server.chat().id
    assert server.rate("k", id=receipt, score=1).status_code == 503
    assert (server.health["recording"], "bucket_error" in server.health) == (True, True)
    server.stop()
    blocker.unlink()
    assert serve(url=url).rate("k", id=receipt, score=1).status_code == 200
    assert fetched(tmp_path / "trainer", url) == (1, 1)


def test_what_is_sent_twice_is_merged_once(serve, tmp_path, url):
    server = serve(url=url)
    assert server.rate(id=server.chat(n=2).id, score=1).is_success
    # As after a kill between an upload and the note of it.
    with closing(sqlite3.connect(server.folder / "log.db")) as db, db:
        db.execute("INSERT INTO unsent (receipt, key) SELECT receipt, key FROM feedback")
    server.stop()
    assert bytes_in(url).count(b'"score"') == 2
    assert fetched(tmp_path / "trainer", url) == (2, 1)


def test_an_hour_is_read_until_it_is_long_over_and_then_expires(serve, tmp_path, url, monkeypatch):
    server, trainer, now = serve(url=url), tmp_path / "trainer", time.time()
    for calls in (1, 2):
        assert server.rate(id=server.chat("private").id, score=1).is_success
        assert fetched(trainer, url, keep_days=1).calls == calls
    server.stop()
    monkeypatch.setattr(time, "time", lambda: now + 3 * 3600)
    assert fetched(trainer, url, keep_days=1) == (2, 2)
    with TrafficLog(trainer / "traffic") as log:
        assert not log.db.execute("SELECT 1 FROM fetched WHERE name LIKE '%.json'").fetchall()
        assert bucket.fetch(log, url) == (0, 0)
    monkeypatch.setattr(time, "time", lambda: now + 25 * 3600)
    assert fetched(trainer, url, keep_days=1) == (0, 0)
    assert b"private" not in bytes_in(url) + bytes_in(trainer)


@pytest.mark.parametrize("bad", ["bucket/folder", "s3://key:secret@bucket", "s3://", "s3://b?x=1"])
def test_a_url_names_a_bucket_and_no_secret(bad):
    with pytest.raises(ValidationError):
        TrafficSettings(url=bad)
