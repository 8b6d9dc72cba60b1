"""The canary's rule, on records that are made up here."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import canary_rates
from benchmarks.canary_rates import World
from etude.gate.betting import wealth
from etude.gate.live import Ballot, CanaryTerms, ScoreTest, ballots_of, judge
from etude.schema.canary import Assignment, Rating, Sign

TERMS = CanaryTerms(share=0.5, deadline=10**6, wait_seconds=0, risk=0.002, length_ratio=3)


def user(number, is_canary, share=0.5):
    return Assignment("key", f"{'0f'[not is_canary]}{number:015x}", share)


def ratings(count, score_of, first=0, share=0.5, **metadata):
    """One from each user, on the two sides by turns."""
    return [
        Rating(user(n, n % 2, share), f"r{n}", n, n, score_of(n % 2, n // 2), metadata)
        for n in range(first, first + count)
    ]


def verdict(given=(), signs=(), now=10**5, **terms):
    return judge(TERMS.model_copy(update=terms), given, signs, now)


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_between_equal_versions_each_bet_is_fair_whatever_the_scores(share):
    # Over every way to deal the users, the mean wealth must be exactly what it began with.
    scores, means = [1, 1, 1, 0.2, 0, 0, 1, 0], np.zeros(2)
    for sides in itertools.product([False, True], repeat=len(scores)):
        dealt = enumerate(zip(sides, scores, strict=True))
        test = ScoreTest([Ballot(n, user(n, side, share), score) for n, (side, score) in dealt])
        assert min(test.better.min(), test.worse.min()) > 0
        chance = math.prod(share if side else 1 - share for side in sides)
        means += chance * np.array([test.better[-1], test.worse[-1]])
    assert means == pytest.approx([1, 1])


def test_endless_evidence_stays_a_number():
    assert math.isfinite(wealth(np.full(5000, 9.0), np.ones(5000))[-1])


def test_a_ballot_is_the_mean_of_the_last_words_when_its_wait_ends():
    ann, bob, cy = (user(n, n % 2) for n in range(3))
    given = [
        Rating(ann, "a", 0, 1, 1.0, {}),
        Rating(ann, "a", 0, 9, 0.0, {}),
        Rating(ann, "b", 4, 5, 0.5, {}),
        Rating(ann, "c", 8, 11, 1.0, {}),  # after her ballot has closed
        Rating(bob, "d", 0, 11, 1.0, {}),  # too late for its own wait
        Rating(bob, "e", 3, 12, 0.0, {}),
        Rating(cy, "f", 11, 11, 1.0, {}),  # quick, but it waits like the others
    ]
    assert ballots_of(given[::-1], 10, until=20) == [(10, ann, 0.25), (13, bob, 0.0)]
    assert ballots_of(given, 0, until=20) == [(1, ann, 1.0), (11, bob, 1.0), (11, cy, 1.0)]


@pytest.mark.parametrize("score", [0.0, 1.0])
def test_one_users_many_votes_and_faults_count_once(score):
    loud = user(10**6, is_canary=True)
    given = ratings(40, lambda _, turn: turn % 2)
    given += [Rating(loud, f"loud{n}", 50 + n, 50 + n, score, {"a": "b"}) for n in range(2000)]
    signs = [Sign(loud, kind, 10**5) for kind in ("error", "broken", "reply")] * 500
    found = verdict(given, signs)
    assert (found.outcome, found.evidence["rated"]) == ("open", {"champion": 20, "canary": 21})


def test_the_share_doubles_with_the_evidence_and_stops_at_half():
    found = [verdict(ratings(n, lambda side, _: side), share=0.1) for n in range(40)]
    assert [share for share, _ in itertools.groupby(v.share for v in found)] == [0.1, 0.2, 0.4, 0.5]
    assert [outcome for outcome, _ in itertools.groupby(v.outcome for v in found)] == [
        "open",
        "better",
    ]


def test_a_gain_must_clear_the_margin():
    given = ratings(3000, lambda side, _: 0.5 + 0.2 * side)
    assert [verdict(given, margin=margin).outcome for margin in (0.1, 0.25)] == ["better", "open"]


def test_dislikes_count_where_nobody_sends_likes():
    given = [Rating(user(n, n % 5), f"r{n}", n, n, 0.0, {}) for n in range(200)]
    assert verdict(given).outcome == "worse"


def test_a_slice_that_falls_first_holds_back_a_gain_and_then_ends_it():
    gain = ratings(400, lambda side, _: side, topic="most")
    fall = ratings(60, lambda side, _: 1 - side, first=400, topic="Refunds")
    held, ended = verdict(gain + fall[:10], share=0.1), verdict(gain + fall)
    assert (held.outcome, held.share, ended.outcome) == ("open", 0.1, "worse")
    assert "'topic: refunds'" in ended.reason
    assert verdict(gain + fall, no_veto=["topic"]).outcome == "better"


def test_among_many_slices_one_that_looks_a_little_worse_holds_nothing_back():
    gain = [r for n in range(40) for r in ratings(10, lambda side, _: side, 10 * n, tenant=str(n))]
    fall = ratings(10, lambda side, _: 1 - side, first=400, tenant="unlucky")
    assert verdict(gain + fall).outcome == "better"


def test_ratings_that_close_after_the_deadline_decide_nothing():
    given = ratings(100, lambda side, _: side)
    assert verdict(given, now=3, deadline=4).outcome == "open"
    assert verdict(given, deadline=4).outcome == "expired"


@pytest.mark.parametrize(
    ("sign", "words", "off"),
    [
        (lambda side: Sign(side, "error"), "got an error", {"guards_errors": False}),
        (lambda side: Sign(side, "broken"), "broke its schema", {"guards_errors": False}),
        (lambda side: Sign(side, "abandoned"), "left before its end", {"guards_errors": False}),
        (lambda side: Sign(side, "reply", 500), "3 times as long", {"length_ratio": None}),
    ],
)
def test_a_bad_sign_needs_no_feedback_unless_its_guard_is_off(sign, words, off):
    sides = [user(n, n % 10 == 9, share=0.1) for n in range(300)]
    signs = [sign(side) if side.is_canary else Sign(side, "reply", 50) for side in sides]
    assert words in verdict(signs=signs).reason
    assert verdict(signs=signs, **off).outcome == "open"
    assert verdict(signs=list(map(sign, sides))).outcome == "open"


def test_replies_may_grow_within_the_guard():
    signs = [Sign(user(n, n % 2), "reply", 140 if n % 2 else 50) for n in range(5000)]
    assert verdict(signs=signs).outcome == "open"


def test_simulated_users_roll_back_a_worse_canary_and_seldom_an_equal_one():
    hard = World(share=0.5, sessions=1200, shift=-0.4, regulars=0.2, looks=1)
    equal = [canary_rates.play(hard, seed).outcome for seed in range(100)]
    assert (equal.count("worse") <= 5, equal.count("better")) == (True, 0)
    worse = replace(hard, gain=-0.2, shift=0, regulars=0, sessions=2400, looks=24)
    endings = [canary_rates.play(worse, seed) for seed in range(21)]
    assert {ending.outcome for ending in endings} == {"worse"}
    assert sorted(ending.counted for ending in endings)[10] <= 200
