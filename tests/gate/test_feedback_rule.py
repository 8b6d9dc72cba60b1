"""What held-out feedback proves of a reply, and what the gate makes of it."""

import json
from dataclasses import asdict, replace

import pytest

from etude.agents.replay import KnownScore, known_score
from etude.config.gate import GateSettings
from etude.evaluation.scores import Evaluation
from etude.gate.reasons import explain
from etude.gate.rule import Gate
from etude.schema.design import HoldoutDesign, SliceTasks
from etude.schema.traffic import Episode, ServedCall
from etude.traffic.replies import as_sampled
from tests.support.records import make_call, make_rollout

SCHEMA = {"type": "object", "properties": {"team": {"enum": [*"abc"]}}, "required": ["team"]}
LABELS = {"type": "json_schema", "json_schema": {"name": "Route", "schema": SCHEMA}}


def said(team):
    return {"role": "assistant", "content": json.dumps({"team": team})}


def episode(score, correction=None, form=LABELS, turns=1):
    """Its replies were all `a`."""
    call = make_call("r", 0, [], [], response=said("a"), response_format=form)
    return Episode("e", [ServedCall("r", call, "base")] * turns, score, correction)


@pytest.mark.parametrize(
    ("rated", "replies", "expected"),
    [
        (episode(0.8), [{"content": '{ "team":"a" }'}], KnownScore(0.8, 0)),
        (episode(0), [said("b")], KnownScore(0, 1)),
        (episode(1), [said("b")], KnownScore(0, 1, abandoned=1)),
        (episode(1, form=None), [said("b")], KnownScore(0, 1)),
        (episode(0, {"content": "b"}), [said("b")], KnownScore(1, 0)),
        (episode(0, said("b")), [said("c")], KnownScore(0, 0)),
        (episode(0, said("b"), form=None), [said("c")], KnownScore(0, 1)),
        (episode(1, turns=2), [said("a"), said("a")], KnownScore(1, 0)),
        (episode(1, turns=2), [said("b"), said("a")], KnownScore(0, 1)),
    ],
)
def test_only_a_reply_that_was_rated_or_corrected_has_a_known_score(rated, replies, expected):
    assert known_score(rated, replies) == expected


def evaluation(name, episodes, teams):
    rollouts = []
    for number, (rated, team) in enumerate(zip(episodes, teams, strict=True)):
        metrics = asdict(known_score(rated, [said(team)]))
        about = {"metrics": metrics, "task": rated.to_task().fields}
        rollouts.append(make_rollout(str(number), metrics.pop("reward"), str(number), **about))
    return Evaluation(name, rollouts, {}, replies={str(n): team for n, team in enumerate(teams)})


def trial(episodes, teams, rival=None, design=None):
    gate = Gate(GateSettings(), design or HoldoutDesign(), is_traffic=True)
    sides = ("v0", rival or "a" * len(teams)), ("v1", teams)
    return gate.compare(*(evaluation(name, episodes, each) for name, each in sides), 0.025)


THUMBS = [episode(1)] * 50 + [episode(0)] * 50


def test_thumbs_alone_cannot_prove_a_gain():
    found = trial(THUMBS, "a" * 45 + "b" * 45 + "a" * 10)
    assert (found.gain, found.gain_at_most) == pytest.approx((-0.05, 0.35))
    assert found.outcome == "undecided"
    assert "-0.050 and +0.350" in explain(found, "v0", 1)


def test_corrections_can():
    found = trial(THUMBS[:50] + [episode(0, said("b"))] * 50, "a" * 50 + "b" * 40 + "c" * 10)
    assert (found.gain, found.gain_at_most, found.outcome) == (0.4, 0.4, "passed")


@pytest.mark.parametrize(
    ("liked", "left", "outcome"), [(0, 0, "undecided"), (200, 40, "undecided"), (200, 0, "passed")]
)
def test_fixing_what_was_corrected_proves_nothing_of_the_unrated_rest(liked, left, outcome):
    """With 200 wrong replies in 2000, mending 160 and spoiling a fifth of the rest is a loss."""
    episodes = [episode(0, said("b"))] * 200 + [episode(1)] * liked
    teams = "b" * 160 + "c" * (40 + left) + "a" * (liked - left)
    found = trial(episodes, teams, design=HoldoutDesign(unrated_share=1 - len(episodes) / 2000))
    assert found.gain >= 0.3 and found.outcome == outcome


def test_a_slice_shows_no_more_gain_than_is_proven():
    design = HoldoutDesign([SliceTasks("app", "ios", list(map(str, range(12))))])
    [check] = trial([episode(1)] * 20, "a" * 20, rival="b" * 20, design=design).slices
    assert check.candidate == check.baseline


def test_a_request_that_both_were_refused_is_no_doubt():
    sides = [replace(evaluation(name, THUMBS, "c" * 100), replies={}) for name in ("v0", "v1")]
    found = Gate(GateSettings(), is_traffic=True).compare(*sides, 0.025)
    assert (found.gain, found.gain_at_most) == (0, 0)


@pytest.mark.parametrize(
    ("labels", "written"), [([1, 2], "2"), (["1", "2"], "2"), ([False, True], "true")]
)
def test_a_label_alone_may_be_a_number_or_a_truth_value(labels, written):
    schema = SCHEMA | {"properties": {"team": {"enum": labels}}}
    rated = episode(0, {"content": written}, LABELS | {"json_schema": {"schema": schema}})
    assert known_score(rated, [said(labels[1])]) == KnownScore(1, 0)


def test_a_tool_call_corrects_no_choice_that_had_no_tools():
    use = {"tool_calls": [{"function": {"name": "find", "arguments": "{}"}}]}
    assert as_sampled(use, episode(0).calls[0].call) is None


def test_leaving_liked_labels_is_refused_but_rewording_liked_text_is_not():
    teams = "b" * 30 + "a" * 70
    assert trial(THUMBS, teams).outcome == "refused"
    assert trial([episode(e.score, form=None) for e in THUMBS], teams).outcome == "undecided"


def test_a_slice_that_leaves_its_liked_labels_is_a_veto():
    design = HoldoutDesign([SliceTasks("app", "ios", list(map(str, range(12))))])
    found = trial(THUMBS, "b" * 12 + "a" * 38 + "b" * 50, design=design)
    assert found.gain_at_most > 0
    assert ([check.value for check in found.fallen], found.outcome) == (["ios"], "refused")


def test_a_reply_that_both_give_is_no_gain_and_no_doubt():
    found = trial(THUMBS, "b" * 100, rival="b" * 100)
    assert (found.gain, found.gain_at_most, found.outcome) == (0, 0, "undecided")


def test_a_liked_reply_is_no_proof_that_the_rivals_other_one_was_wrong():
    found = trial([episode(1)] * 100, "a" * 100, rival="b" * 100)
    assert (found.gain, found.gain_at_most, found.outcome) == (0, 1, "undecided")
