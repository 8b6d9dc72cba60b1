import os
import time
from dataclasses import replace
from unittest.mock import patch

import pytest

from etude.cli import traffic as command
from etude.cli.main import main
from etude.pipeline.lock import project_lock
from etude.schema.errors import MissingValue, NotFound, ProjectBusy, UnknownName
from etude.schema.traffic import Feedback
from etude.traffic import bucket
from etude.traffic.counts import tallies
from etude.traffic.judgements import add_judgements, judgements
from etude.traffic.log import TrafficLog
from tests.support.episodes import DAY, START, add, add_rated, said, served, users_in
from tests.support.serving import bytes_in

CALLS = [
    served("own", question="SECRET " * 2000, user="ada", session="SECRET-chat"),
    served("unnamed", question="SECRET too", session="SECRET-chat"),
    served("alone", question="SECRET again", user="ada", metadata={"note": "SECRET"}),
    served("other", question="PUBLIC", user="bob", session="bob's"),
    served("stranger", question="PUBLIC too"),
]
FEEDBACK = [
    Feedback(START, "own", score=0, comment="SECRET remark", key="SECRET-key"),
    Feedback(START, "unnamed", correction=said("SECRET reply")),
    Feedback(START, session="SECRET-chat", comment="SECRET on the whole"),
    Feedback(START, "other", score=1),
]


@pytest.fixture
def project(project):
    project.set(task="traffic", traffic={"wait_hours": 1})
    return project


@pytest.fixture
def log(project):
    """Stays open, as a server's does."""
    with TrafficLog(TrafficLog.folder_of(project.files)) as opened:
        yield opened


def erase(project, name):
    command.run("erase", name, project.root)


def test_a_person_leaves_every_file_of_an_open_log_and_the_others_stay(project, log):
    log.add_calls(CALLS)
    log.add_feedback(FEEDBACK)
    add_judgements(log, "judge", judgements(log, "judge") | {("alone", 0): 1, ("stranger", 0): 1})
    assert b"SECRET" in b"".join(project.snapshot("traffic/*").values())
    erase(project, "ada")
    content = b"".join(project.snapshot("traffic/*").values())
    assert b"SECRET" not in content and b'"ada"' not in content
    assert (list(log.calls()), list(log.feedback())) == (CALLS[3:], FEEDBACK[3:])
    assert log.db.execute("SELECT receipt FROM judgements").fetchall() == [("stranger",)]


def test_what_was_erased_cannot_come_back_but_the_person_can(project, log):
    add(project.files, CALLS, FEEDBACK)
    erase(project, "ada")
    later = time.time() + 1
    # A file with no times is dated by its import.
    redated = [replace(c, call=replace(c.call, started_at=later)) for c in CALLS]
    unseen = [served("old", user="ada"), served("old too", session="SECRET-chat")]
    assert log.add_calls([*CALLS, *redated, *unseen]) == 0
    assert log.add_feedback([FEEDBACK[2], replace(FEEDBACK[2], at=later)]) == 0
    with pytest.raises(NotFound):
        log.add_feedback(FEEDBACK[:1])
    assert log.add_calls([served("new", later, user="ada", session="SECRET-chat")]) == 1
    assert log.add_feedback([FEEDBACK[2], replace(FEEDBACK[2], at=later)]) == 1
    erase(project, "ada")
    assert log.counts() == (2, 1)


def test_the_command_erases_what_only_the_bucket_has(project, tmp_path):
    project.set(traffic={"url": (url := str(tmp_path / "bucket"))})
    with TrafficLog(tmp_path / "server") as server:
        server.add_calls(CALLS)
        server.db.execute("INSERT INTO unsent (receipt) SELECT receipt FROM calls")
        bucket.send(server, url)
    erase(project, "ada")
    assert (b"SECRET" in bytes_in(url), b"PUBLIC" in bytes_in(url)) == (False, True)


def test_a_refused_erasure_changes_nothing(project, log):
    add(project.files, CALLS, FEEDBACK)
    before = list(log.db.iterdump())
    with pytest.raises(UnknownName):
        erase(project, "Ada")
    with pytest.raises(MissingValue):
        erase(project, "")
    with project_lock(project.files, "a run"), pytest.raises(ProjectBusy):
        erase(project, "ada")
    assert list(log.db.iterdump()) == before


def test_a_reply_counts_with_the_last_word_on_it_or_else_on_its_session(project, log):
    calls = [served(name, session="chat") for name in "abc"] + [served("unrated")]
    calls += [served(name, START + DAY) for name in ("wrong", "confirmed", "remarked")]
    feedback = [
        Feedback(START + 2, "a", score=0.25),
        Feedback(START + 1, "a", score=1),
        Feedback(START + 3, session="chat", score=1),
        Feedback(START, "wrong", correction=said("b")),
        Feedback(START, "confirmed", correction=said("a")),
        Feedback(START, "remarked", comment="Hm."),
    ]
    add(project.files, calls, feedback)
    assert {day: (t.calls, t.rated, t.score) for (day, _), t in tallies(log).items()} == {
        "2024-10-04": (4, 3, 0.75),
        "2024-10-05": (3, 2, 0.5),
    }


def test_the_counts_cap_a_loud_user_and_are_harmless_in_a_terminal(project, capsys):
    with pytest.raises(NotFound):
        command.run(None, None, project.root)
    loud, *others = users_in("train", 31)
    add_rated(project.files, others)
    add_rated(project.files, [loud], each=300, score=0.0)
    odd = replace(served("odd", time.time()), version="imported:\x1b[2J\nmodel")
    add(project.files, [odd], [Feedback(START, "odd", comment="\x1b[2J")])
    command.run(None, None, project.root)
    text = capsys.readouterr().out
    assert text.splitlines()[1].split() == ["2024-10-04", "base", "330", "330", "100%", "0.600"]
    assert r"imported:\x1b[2J model" in text and "\x1b" not in text
    assert "Comments: 1." in text and "wait_hours: 1 replies" in " ".join(text.split())


def test_a_command_reads_the_env_file_of_the_project_that_it_is_given(
    project, log, tmp_path_factory, monkeypatch
):
    url = str(tmp_path_factory.mktemp("bucket"))
    log.add_calls(CALLS)
    log.db.execute("INSERT INTO unsent (receipt) SELECT receipt FROM calls")
    bucket.send(log, url)
    project.set(traffic={"url": "${oc.env:ITS_BUCKET}"})
    (project.root / ".env").write_text(f"ITS_BUCKET={url}\n")
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    with patch.dict(os.environ):
        main(["traffic", "erase", "--user", "ada", "--project", str(project.root)])
    assert (b"SECRET" in bytes_in(url), b"PUBLIC" in bytes_in(url)) == (False, True)
