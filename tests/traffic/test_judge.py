import json
import sys

import pytest

from etude.config.plans import EvaluatePlan
from etude.schema.errors import InvalidValue, TooManyErrors, UnknownName
from etude.schema.tables import TASKS
from etude.schema.traffic import Episode
from etude.traffic.judgements import agreement
from etude.traffic.snapshot import read_index
from tests.support.episodes import START, add, add_enough, add_rated, served, users_in

JUDGE = """
import json
from pathlib import Path

HERE = Path(__file__).parent

def score(task, response, rubric):
    with (HERE / "asked.jsonl").open("a") as file:
        file.write(json.dumps([task["receipt"], task["messages"], task["metadata"]]) + "\\n")
    if response == "down" and (HERE / "outage").exists():
        raise ConnectionError("the judge's model is down")
    return {"bad": 0, "huge": 7}.get(response, float(rubric.format()))
"""


@pytest.fixture
def project(project):
    (project.root / "judge.py").write_text(JUDGE)
    project.params["task"] = {"preset": "traffic", "judge": "judge.py:score"}
    project.set(traffic={"wait_hours": 0}, runners={"max_attempts": 1})
    project.set(resources={"rubric": {"template": "1"}})
    add_enough(project.files)
    return project


def add_unrated(project, *replies, split="train"):
    (user,) = users_in(split, 1)
    about = {"user": user, "metadata": {"domain": "a"}}
    add(project.files, [served(r, START + n, reply=r, **about) for n, r in enumerate(replies)])


def night(project):
    """The unrated replies that the judge was asked about."""
    (asked := project.root / "asked.jsonl").write_text("")
    project.stage("plan")
    project.stage("tasks")
    seen = [json.loads(line) for line in asked.read_text().splitlines()]
    return {receipt: rest for receipt, *rest in seen if "/" not in receipt}


def labels(project):
    episodes = (Episode.from_task(t.fields) for t in TASKS.read(project.files.tasks("train")))
    return {e.calls[0].receipt: e.score for e in episodes if e.labelled_by == "model"}


def test_a_judge_labels_the_newest_unrated_training_episodes_once(project):
    project.set(traffic={"max_judged": 2})
    add_unrated(project, "old", "bad", "good")
    add_unrated(project, "held out", split="test")
    add_rated(project.files, users_in("train", 2), at=START + 1, score=0, reply="bad")
    add_rated(project.files, users_in("train", 1), at=START + 2, score=0)
    asked = night(project)
    assert asked.keys() == {"bad", "good"}
    assert asked["bad"] == [[{"role": "user", "content": "question bad"}], {"domain": "a"}]
    assert labels(project) == {"bad": 0, "good": 1}
    index = read_index(project.files.snapshot, "split", "labelled_by").to_pylist()
    assert [row["split"] for row in index if row["labelled_by"] == "model"] == ["train"] * 2
    # The cap leaves out the first user's oldest.
    found = project.json("runs/_tasks/traffic.json")["judge"]["agreement"]
    assert found == {"count": 4, "share": 0.75, "kappa": 0.5}
    assert EvaluatePlan.read(project.files.plan("evaluate")).task.judge is None

    assert night(project).keys() == {"old"}
    assert night(project) == {}
    project.set(resources={"rubric": {"template": "0.75"}})
    assert night(project).keys() == {"bad", "good"}
    assert labels(project) == {"bad": 0, "good": 0.75}


def test_an_outage_is_no_score_and_loses_none(project):
    add_unrated(project, "good", "down")
    (project.root / "outage").touch()
    with pytest.raises(TooManyErrors):
        night(project)
    project.set(task={"max_error_rate": 1})
    night(project)
    assert labels(project) == {"good": 1}
    (project.root / "outage").unlink()
    assert night(project).keys() == {"down"}
    assert labels(project) == {"good": 1, "down": 1}


def test_a_judge_that_does_not_fit_traffic_is_refused(project):
    add_unrated(project, "huge")
    with pytest.raises(InvalidValue):
        night(project)
    (project.root / "judge.py").write_text("def score(response, answer): ...")
    del sys.modules["judge"]
    with pytest.raises(UnknownName):
        project.stage("plan")


def test_kappa_is_agreement_beyond_chance():
    table = [(1, 1)] * 20 + [(1, 0)] * 5 + [(0, 1)] * 10 + [(0, 0)] * 15
    assert agreement(table) == pytest.approx({"count": 50, "share": 0.7, "kappa": 0.4})
    assert agreement([(1, 1)])["kappa"] is None
