import pytest

from etude.evaluation.traffic import TrafficGroup, summarize_traffic
from etude.schema.traffic import Feedback
from tests.support.episodes import DAY, START, add, add_enough, add_rated, served, users_in


def summary(project):
    project.set(task="traffic", traffic={"wait_hours": 0})
    project.stage("plan")
    project.stage("tasks")
    return summarize_traffic(project.files)


def test_a_loud_user_decides_no_mean_and_no_slice_is_one_persons(project):
    loud, *others = users_in("train", 31)
    add_enough(project.files)
    add_rated(project.files, others, at=START + DAY, metadata={"desk": "Cards"})
    add_rated(project.files, [loud], 300, START + DAY, 0.0, metadata={"desk": "Mine"})
    add(project.files, [served(f"unrated {n}", START + DAY) for n in range(70)])
    found = summary(project)
    day = found.days["2024-10-05"].figures
    assert (day["calls"], day["rated_share"], day["score"]) == (400, 330 / 400, 30 / 50)
    assert day["score_low"] < 0.3 and "model_score" not in day
    assert [*found.slices] == [("desk", "cards")]
    assert found.versions["base"].figures == found.whole.figures


def test_the_disliked_are_of_the_training_split_and_one_for_each_user(project):
    add_enough(project.files)
    quiet, vocal, mild = users_in("train", 3)
    add_rated(project.files, [quiet, *users_in("val", 1), *users_in("test", 1)], 3, START + 9, 0.0)
    calls = [served("why", user=vocal), served("mild", START + 99, user=mild)]
    said = [Feedback(START, "why", score=0, comment="No."), Feedback(START, "mild", score=0.25)]
    add(project.files, calls, said)
    shown = [(d.episode.calls[0].receipt, d.comment) for d in summary(project).disliked]
    assert shown == [("why", "No."), (f"{quiet}/{START + 11}", None), ("mild", None)]


def test_a_models_scores_stay_apart_and_thumbs_that_agree_leave_doubt():
    group, row = TrafficGroup(), {"calls": 1, "is_corrected": 0, "comment": None, "is_capped": 0}
    for n in range(40):
        by = {"labelled_by": "model", "score": 0.0} if n % 2 else {"labelled_by": "people"}
        group.add(row | {"voter": str(n), "score": 1.0} | by)
    figures = group.figures
    assert (figures["score"], figures["model_score"], figures["rated_share"]) == (1, 0, 0.5)
    # Wilson's bound for 20 of 20.
    assert figures["score_low"] == pytest.approx(0.839, abs=0.05)
