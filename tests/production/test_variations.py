"""The rule for what a night tries after a refusal."""

from dataclasses import dataclass

import pytest

from etude.gate.decision import Decision
from etude.history.events import GateEvent
from etude.production.variations import (
    NIGHTS_ON_A_SEED,
    Finding,
    Variation,
    awaits_promotion,
    next_variation,
)

LINES = {"v1": {"from": "v0"}, "v2": {"from": "v1"}}


@dataclass
class Trial:
    """All that the rule may read of a try. It has no gain, so reading that would fail."""

    is_worse: bool = False
    breaches: tuple = ()
    fallen: tuple = ()


def finding(rewards, *trials, outcome="refused", ends=("v2",), **rivals):
    """Of a run whose validation rewards are known to within 0.1."""
    scores = {f"v{number}": reward for number, reward in enumerate(rewards)}
    decision = Decision.model_construct(
        outcome=outcome,
        candidate=max([*scores][1:], key=scores.get),
        version_id="id",
        validation=scores | rivals,
        trials=[*trials],
    )
    return Finding.of(decision, ends, {name: score - 0.1 for name, score in scores.items()})


def event(kind, version="id"):
    return GateEvent(kind, 0, version, detail={"champion_id": None})


RISING = (0.4, 0.5, 0.6)


@pytest.mark.parametrize(
    ("found", "why"),
    [
        (finding(RISING, Trial()), "v2 won on validation"),
        (finding(RISING, Trial(), outcome="undecided"), "v2 won on validation"),
        (finding((0.4, 0.55, 0.5), Trial()), "v1 won on validation"),
        (finding((0.4, 0.4, 0.4)), "no gain yet"),
        (finding((0.4, 0.38, 0.35)), "no gain yet"),
        (finding(RISING, baseline=0.9), "no gain yet"),
    ],
)
def test_it_trains_on_while_nothing_speaks_against_that(found, why):
    chosen = next_variation(Variation(seed_offset=4), found, [event("refused")])
    assert (chosen.seed_offset, [*chosen.added(LINES)]) == (4, ["v3", "v4"])
    assert why in chosen.why


@pytest.mark.parametrize(
    ("found", "later", "why"),
    [
        (finding((0.4, 0.3, 0.2)), [], "fell from 0.400 at v0 to 0.200 at v2"),
        (finding((0.4, 0.7, 0.5), Trial()), [], "fell from 0.700 at v1"),
        (finding(RISING, Trial(is_worse=True)), [], "no better"),
        (finding(RISING, Trial(), Trial(breaches=("length",))), [], "guard"),
        (finding(RISING, Trial(fallen=("refunds",))), [], "slice"),
        (finding(RISING, Trial(), ends=()), [], "no version can be trained further"),
        (finding(RISING, Trial(), outcome="passed"), ["promoted"], "`start` is not"),
        (finding(RISING, Trial(), outcome="passed"), ["promoted", "rolled_back"], "rolled back"),
        (finding(RISING, Trial(), outcome="passed"), ["canary_rolled_back"], "back as a canary"),
        (finding(RISING, Trial(), outcome="passed"), ["canary_withdrawn"], "withdrawn"),
    ],
)
def test_otherwise_it_starts_again_with_a_new_seed(found, later, why):
    events = [event("passed" if found.has_passed else "refused"), *map(event, later)]
    chosen = next_variation(Variation(seed_offset=4, after="v2", nights=2), found, events)
    assert (chosen.seed_offset, chosen.added(LINES)) == (5, {})
    assert why in chosen.why
    assert not awaits_promotion(found, events)


def test_a_run_that_changed_nothing_goes_on_to_other_tasks():
    same = Decision.model_construct(
        outcome="refused", candidate="v0", version_id="id", validation={"v0": 0, "v1": 0}, trials=[]
    )
    found = Finding.of(same, ["v1"], {"v0": 0, "v1": 0})
    assert next_variation(Variation(), found, [event("promoted")]).after == "v1"


def test_only_a_candidate_that_passed_is_waited_for():
    passed, unproven = (finding(RISING, Trial(), outcome=o) for o in ("passed", "undecided"))
    assert awaits_promotion(passed, [event("passed"), event("canary_withdrawn", "another")])
    assert not awaits_promotion(unproven, [event("undecided")])


def test_a_year_of_refusals_repeats_nothing_and_grows_no_longer():
    variation, runs = Variation(), [(0, 0)]
    for night in range(1, 365):
        found = finding(RISING, Trial(is_worse=night % 7 == 0))
        variation = next_variation(variation, found, [event("refused")] * night)
        runs.append((variation.seed_offset, len(variation.added(LINES))))
    assert len(set(runs)) == 365
    assert max(added for _, added in runs) == len(LINES) * (NIGHTS_ON_A_SEED - 1)


def test_a_clone_does_not_repeat_the_seeds_that_another_copy_had_refused():
    worse, events, variation, used = finding((0.4, 0.3, 0.2)), [], Variation(), set()
    for _ in range(5):
        events.append(event("refused"))
        used.add((variation := next_variation(variation, worse, events)).seed_offset)
    assert next_variation(Variation(), worse, [*events, event("refused")]).seed_offset not in used


def test_added_lines_copy_the_best_end_and_take_no_name_of_the_users():
    slow = {"train": {"lr": 1e-5, "online_steps": 20}}
    lines = {
        "v1": {"from": "v0", "algorithm": "sft"},
        "v2": {"from": "v1"},
        "v4": {"from": "v1", **slow},
    }
    found = finding((0.4, 0.5, 0.5, 0.0, 0.6), Trial(), ends=("v2", "v4"))
    second = next_variation(Variation(), found, [])
    assert second.added(lines) == {"v5": {"from": "v4", **slow}}
    third = next_variation(second, found.model_copy(update={"end": "v5"}), [])
    assert third.added(lines) == {"v5": {"from": "v4", **slow}, "v6": {"from": "v5", **slow}}
