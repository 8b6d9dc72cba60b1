from types import SimpleNamespace

import pytest

from etude.config.gate import GateSettings
from etude.evaluation.scores import Evaluation
from etude.gate.decision import title
from etude.gate.reasons import explain
from etude.gate.rule import Examiner, Gate, HeldOutEvidence, Tried, ValidationEvidence
from etude.gate.vetoes import compare_with_past
from etude.history.card import Lineage
from etude.schema.design import HoldoutDesign
from etude.schema.layout import CHAMPION, ENDPOINT
from etude.schema.records import Status
from tests.support.records import SCORING, make_rollout


def scored(name, rewards, length=10, failures=0, **metrics):
    rollouts = [
        make_rollout(
            name,
            reward,
            str(number),
            Status.FAILED if number < failures else Status.SUCCEEDED,
            task={"book": number // 25},
            metrics=metrics,
        )
        for number, reward in enumerate(rewards)
    ]
    return Evaluation(name, rollouts, {name: length})


def wins(count, size=100):
    return [0.0] * (size - count) + [1.0] * count


def trial(candidate, rival=None, risk=0.025, design=None, earned=(), **gate):
    rival = rival or scored("v0", wins(40), polite=0.9)
    return Gate(GateSettings(**gate), design or HoldoutDesign()).compare(
        rival, candidate, risk, earned
    )


def validated(rewards, rivals, shipped=None, alike=()):
    """Evidence on v0, v1 and v2, of which those in `alike` answer as v0 does."""
    versions = {
        name: SimpleNamespace(id=f"id-{name}", parent="id-v0") for name in ("v0", "v1", "v2")
    }
    ids = {name: "v0" if name in alike else name for name in rewards}
    lineage = Lineage(parent=None, data_hash="data", git_commit=None, git_dirty=False)
    return ValidationEvidence(rewards, ids, versions, rivals, shipped, shipped and "old", lineage)


@pytest.mark.parametrize(
    ("rewards", "shipped", "alike", "selected"),
    [
        ((0.1, 0.5, 0.5), None, (), ("v1", "v1", None)),
        ((0.5, 0.4, 0.5), None, (), ("v0", "v2", "refused")),
        ((0.1, 0.5, 0.4), None, ("v1",), ("v1", "v2", None)),
        ((0.1, 0.5, 0.4), None, ("v1", "v2"), ("v1", "v1", "refused")),
        ((0.1, 0.5, 0.4), "v1", (), ("v1", "v1", "kept")),
        ((0.1, 0.5, 0.6), "v1", (), ("v2", "v2", None)),
        ((0.5, 0.1, 0.2), "v0", (), ("v0", "v2", "refused")),
    ],
)
def test_only_a_new_version_that_leads_on_validation_is_tried(rewards, shipped, alike, selected):
    rewards = dict(zip(("v0", "v1", "v2"), rewards, strict=True))
    selection = Gate(GateSettings()).select(validated(rewards, [shipped or "v0"], shipped, alike))
    assert (selection.best, selection.candidate, selection.outcome) == selected


@pytest.mark.parametrize(("endpoint_wins", "outcome"), [(50, "passed"), (79, "refused")])
def test_a_candidate_must_beat_every_rival_in_a_try(endpoint_wins, outcome):
    rewards = {"v0": 0.1, "v1": 0.8, "v2": 0.7, CHAMPION: 0.4, ENDPOINT: 0.5}
    gate, validation = Gate(GateSettings()), validated(rewards, [CHAMPION, ENDPOINT], CHAMPION)
    rivals = [scored(CHAMPION, wins(40)), scored(ENDPOINT, wins(endpoint_wins))]
    found, ids = HeldOutEvidence(rivals, scored("v1", wins(80))), [*map(str, range(100))]
    trials = gate.test(Examiner(ids, lambda _: found), 0.008)
    decision = gate.decide(validation, Tried("key", 2, trials))
    assert (decision.outcome, decision.version_id, decision.try_number) == (outcome, "id-v1", 2)
    assert (decision.champion_id, decision.lineage.parent) == ("old", "id-v0")
    assert [trial.passed for trial in decision.trials] == [True, outcome == "passed"]
    assert title(ENDPOINT) in decision.reason
    with pytest.raises(ValueError):
        gate.decide(validation)


def test_the_same_evidence_passes_a_first_try_and_not_a_thirtieth():
    first, late = (trial(scored("v1", wins(48)), risk=risk) for risk in (0.025, 0.05 / 30))
    assert (first.passed, first.tasks_to_settle, late.passed) == (True, None, False)
    reason = explain(late, "v0", 30)
    assert "at try 30" in reason
    assert "with 99.833% confidence" in reason
    assert f"about {late.tasks_to_settle} fresh test tasks would prove it" in reason


def test_the_bound_must_clear_the_margin():
    bound = trial(scored("v1", wins(70))).lower_bound
    assert trial(scored("v1", wins(70)), margin=bound - 0.001).passed
    assert not trial(scored("v1", wins(70)), margin=bound + 0.001).passed


def test_a_worse_candidate_is_not_sent_for_more_tasks():
    worse = trial(scored("v1", wins(20)))
    assert (worse.passed, worse.tasks_to_settle) == (False, None)
    assert "These tasks settle it" in explain(worse, "v0", 1)


def test_related_tasks_count_as_one():
    candidate = scored("v1", wins(75))
    assert trial(candidate).passed
    books = {str(number): str(number // 25) for number in range(100)}
    assert not trial(candidate, design=HoldoutDesign(families=books)).passed


def test_families_that_the_test_did_not_draw_are_allowed_for():
    candidate = scored("v1", wins(75))
    assert not trial(candidate, design=HoldoutDesign(largest_family=20)).passed
    whole = trial(candidate).lower_bound
    part = trial(candidate, design=HoldoutDesign(untested_share=0.25))
    assert part.lower_bound == pytest.approx(0.75 * whole - 0.25)
    assert "25.0% of the tasks are in data.split_by families too large" in explain(part, "v0", 1)


def test_rewards_seen_elsewhere_overrule_the_stated_range():
    assert trial(scored("v1", wins(75)), earned=[0, 1]).passed
    assert not trial(scored("v1", wins(75)), earned=[-5, 1]).passed
    # A clear gain needs no range to be set.
    assert trial(scored("v1", [-3] * 100), scored("v0", [-5] * 100)).passed


def test_the_range_of_rewards_says_how_bad_an_unseen_loss_could_be():
    rival, candidate = scored("v0", [0.0] * 100), scored("v1", [0.01] * 100)
    assert not trial(candidate, rival).passed
    assert trial(candidate, rival, reward_range=(0, 0.02)).passed
    # A range that the rewards exceed is widened.
    assert not trial(
        scored("v1", [0.01] * 100), scored("v0", [0.0] * 99 + [-5]), margin=0.02
    ).passed


@pytest.mark.parametrize(
    ("candidate", "guards", "breach"),
    [
        ({"failures": 5}, {}, None),
        ({"failures": 6}, {}, "error_rate went from 0 to 0.06, past its max_rise of 0.05"),
        ({"failures": 6}, {"error_rate": None}, None),
        ({"length": 31}, {}, "length went from 10 to 31, past its max_ratio of 3"),
        ({"length": 13}, {"length": {"max": 12}}, "length is 13, over its max of 12"),
        ({"polite": 0.8}, {"polite": {"max_drop": 0.1}}, None),
        ({"polite": 0.7}, {"polite": {"max_drop": 0.1}}, "past its max_drop of 0.1"),
        ({"polite": 0.7}, {"polite": {"min": 0.75}}, "polite is 0.7, under its min of 0.75"),
        ({"polite": 1}, {"polit": {"min": 0}}, "no 'polit'. Did you mean 'polite'"),
        ({"new": 1}, {"new": {"max_drop": 0}}, "v0 reported no 'new'"),
    ],
)
def test_a_guard_stops_any_gain(candidate, guards, breach):
    result = trial(scored("v1", wins(90), **candidate), guards=guards)
    assert result.lower_bound > 0.3
    assert result.passed == (breach is None)
    assert (breach or "every guard holds") in explain(result, "v0", 1)


@pytest.mark.parametrize(
    ("now", "margin", "how"),
    [
        (scored("now", wins(80)), 0, None),
        (scored("now", wins(79)), 0, None),
        (scored("now", wins(60)), 0, "its reward went from 0.800 to 0.600"),
        (scored("now", wins(60)), 0.2, None),
        (scored("now", wins(80), failures=10), 0, "error_rate went from 0 to 0.1"),
    ],
)
def test_a_fall_must_be_more_than_noise(now, margin, how):
    past, gate = scored("past", wins(80)), GateSettings(margin=margin)
    fallen = compare_with_past(past, now, gate, SCORING).fallen
    assert how in fallen if how else fallen is None
