from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError
from scipy.stats import ttest_rel

from benchmarks.gate_rates import evaluation
from etude.config.gate import GateSettings, GuardSettings
from etude.gate.guards import check_guards
from etude.gate.rule import Gate
from etude.gate.vetoes import compare_with_past
from etude.schema.layout import ENDPOINT
from etude.schema.records import Status
from tests.support.records import SCORING


def side(values=(1,) * 100, seconds=1.0, read=10, name="v"):
    """None is a rollout that failed, and a dict one with those metrics."""
    ids = [*map(str, range(len(values)))]
    found = evaluation(name, dict.fromkeys(ids, 1.0), ids)
    rollouts = [
        replace(
            rollout,
            status=Status.FAILED if value is None else Status.SUCCEEDED,
            metrics={} if value is None else value if isinstance(value, dict) else {"m": value},
            started_at=1.0,
            ended_at=1.0 + took,
        )
        for rollout, value, took in zip(
            found.rollouts, values, np.broadcast_to(seconds, len(ids)), strict=True
        )
    ]
    return replace(found, rollouts=rollouts, prompt_tokens=dict.fromkeys(ids, read))


def check(before, after, families=None, **guard):
    [found] = check_guards({"m": GuardSettings(**guard)}, side(before), side(after), families)
    return found


def test_on_many_rollouts_the_interval_is_the_paired_students_t():
    rng = np.random.default_rng(0)
    before = rng.random(3000)
    after = (before + rng.normal(0, 0.5, 3000)) % 1
    expected = ttest_rel(after, before).confidence_interval()
    assert check(before, after, max_rise=1).change_interval == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("rate", "size"), [(0.02, 40), (0.02, 200), (0.5, 40)])
def test_the_interval_of_a_rate_covers_it_even_when_it_is_rare(rate, size):
    rng = np.random.default_rng(0)
    found = [check([0] * size, 1.0 * (rng.random(size) < rate), max=1) for _ in range(200)]
    assert np.mean([each.interval[0] <= rate <= each.interval[1] for each in found]) >= 0.92


def test_related_tasks_widen_the_interval():
    after, kin = [0] * 50 + [1] * 50, {str(n): str(n // 25) for n in range(100)}
    assert (
        check(after, after, kin, max=1).interval[1]
        > 1
        > 0.61
        > check(after, after, max=1).interval[1]
    )


@pytest.mark.parametrize(
    ("lost", "fails"), [(0, []), (8, ["worst_case"]), (12, ["worst_case", "mean"]), (30, None)]
)
def test_a_guard_is_judged_by_its_mean_or_an_end_of_its_interval(lost, fails):
    ways, after = ["worst_case", "mean", "best_case"], [0] * lost + [1] * (100 - lost)
    found = {way: check([1] * 100, after, max_drop=0.1, judge_by=way) for way in ways}
    assert [way for way in ways if found[way].breach] == (ways if fails is None else fails)
    assert found["mean"].is_sure == (not lost)
    assert ("may be past" in str(found["worst_case"].breach)) == (lost == 8)


def test_failing_on_the_hard_tasks_does_not_keep_a_metric_up():
    dodged = check([1] * 100, [None] * 4 + [1] * 96, max_drop=0.01)
    assert dodged.breach == "m went from 1 to 0.96, past its max_drop of 0.01"
    assert check([9] * 10 + [1] * 90, [None] * 10 + [1] * 90, max=1.5).candidate == 1.8
    alike = [None] * 4 + [1] * 96
    assert not check(alike, alike, max_drop=0).breach


def test_a_candidates_outlier_does_not_lift_its_own_limit():
    assert check([None] * 10 + [1] * 190, [50] + [3] * 199, max_ratio=1.2).baseline == 1


def test_a_failure_does_not_count_in_a_metric_of_another_kind_of_task():
    before = [1] * 50 + [{}] * 50
    assert check(before, [1] * 50 + [None] * 50, min=1).candidate == 1
    assert check(before, [None] * 5 + before[5:], min=1).candidate == 0.9


def breaches(before, after, **guards):
    return Gate(GateSettings(guards=guards)).compare(before, after, 0.025).breaches


def test_the_default_guards_catch_a_version_that_is_far_slower_or_dearer():
    assert breaches(side(), side(seconds=20)) == [
        "latency went from 1 to 20, past its max_ratio of 5"
    ]
    assert breaches(side(read=50), side(read=2400)) == [
        "tokens went from 50 to 2,400, past its max_ratio of 5"
    ]
    assert not breaches(side(), side(read=1030))  # as a rewritten prompt may be


@pytest.mark.parametrize(
    ("before", "after"), [(0.01, 3), (20, 80), (1, [900] * 2 + [1] * 98)], ids=str
)
def test_a_busy_machine_does_not_trip_the_default_guard_on_latency(before, after):
    assert not breaches(side(seconds=before), side(seconds=after))
    assert breaches(side(seconds=before), side(seconds=after), latency={"max_ratio": 2})


def test_only_the_users_own_guard_compares_speed_with_another_machine():
    hosted, slow = side(name=ENDPOINT), side(seconds=60)
    assert not breaches(hosted, slow)
    assert not compare_with_past(side(), slow, GateSettings(), SCORING).fallen
    assert breaches(hosted, slow, latency={"max_ratio": 5})


def test_an_agents_own_metric_keeps_its_name():
    assert side([{"tokens": 3.0}] * 4).measures["tokens"] == 3


@pytest.mark.parametrize("guard", [{"judge_by": "mean"}, {"max": 1, "slack": 1}])
def test_a_guard_that_would_do_nothing_is_refused(guard):
    with pytest.raises(ValidationError, match="max_ratio"):
        GuardSettings(**guard)
