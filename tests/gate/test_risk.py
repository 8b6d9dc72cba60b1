import json
import time

import numpy as np
import pytest
from scipy.stats import binom

from etude.config.gate import GateSettings
from etude.gate.decision import Decision
from etude.gate.outlook import provable_gain
from etude.gate.risk import DAY, risk_of_last, risks
from etude.history.events import GateEvent
from etude.history.folder import History
from etude.history.tries import Try, tries_before
from etude.schema.design import HoldoutDesign

GATE = GateSettings()


def test_tries_in_one_sitting_share_the_savings():
    found = [*risks([Try(0, k) for k in range(1, 200)], GATE)]
    assert found == pytest.approx([0.05 / (k * (k + 1)) for k in range(1, 200)])


@pytest.mark.parametrize("is_fresh", [False, True])
@pytest.mark.parametrize("days", [1, 7])
def test_a_schedule_never_gets_less_than_its_even_share(days, is_fresh):
    found = [*risks([Try(n * days * DAY, 1 if is_fresh else n + 1) for n in range(365)], GATE)]
    assert found[0] == 0.025
    assert min(found) == pytest.approx(days * 0.05 / 30) == found[-1]


def test_savings_come_back_with_time_and_are_for_fresh_tasks():
    spent = [Try(0, k) for k in range(1, 50)] + [Try(20 * DAY, 1)]
    fresh, worn = (risk_of_last([*spent, Try(20 * DAY, k)], GATE) for k in (1, 51))
    assert fresh > 20 * worn > 0
    assert risk_of_last([*spent, Try(60 * DAY, 1)], GATE) == 0.025


def test_a_try_that_passed_gives_its_risk_to_the_first_one_after_that():
    tries = [Try(0, 1, passed_at=2), Try(1, 2), Try(3, 3)]
    assert [*risks(tries, GATE)] == pytest.approx([0.025, 0.025 / 3, 0.025], abs=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_no_pattern_of_tries_spends_more_than_is_promised_in_any_stretch(seed):
    rng, gate = np.random.default_rng(seed), GateSettings(risk=0.1, period_days=10)
    times = np.cumsum(rng.choice([0, 0.01, 1, 30], 120, p=[0.4, 0.3, 0.27, 0.03])) * DAY
    tries = [Try(at, rng.integers(1, 4), at if rng.random() < 0.1 else None) for at in times]
    rates = [*risks(tries, gate)]
    assert min(rates) > 0
    for first in range(len(tries)):
        lost = 0  # on tries that were refused, as all that are no better are until the first error
        for each, rate in zip(tries[first:], rates[first:], strict=True):
            assert lost + rate <= 0.1 + 0.01 * (each.at - times[first]) / DAY + 1e-12
            lost += rate * (each.passed_at is None)


def test_a_clock_that_is_set_back_and_forth_earns_nothing():
    found = [*risks([Try(at * DAY, k + 1) for k, at in enumerate([9, 0, 9, 0, 9])], GATE)]
    assert found == [*risks([Try(0, k + 1) for k in range(5)], GATE)]


def test_a_try_keeps_its_risk_and_pays_for_other_experiments_only_on_its_own_tasks(tmp_path):
    own, alike, apart = (History(tmp_path / name / "history", tmp_path) for name in "abc")

    def risk(history, key, tasks):
        history.count_try(key, "version", tasks, anew=False)
        return risk_of_last(tries_before(history, tasks, key), GATE)

    found = [risk(own, "1", ["x"]), risk(apart, "2", ["y"]), risk(alike, "3", ["x", "z"])]
    assert found == pytest.approx([0.025, 0.025, 0.025 / 3], abs=1e-5)
    own.append(GateEvent("passed", time.time(), "version", "decision", {"try_key": "1"}))
    assert risk(own, "4", ["x"]) == 0.025
    assert [risk(own, "1", ["x"]), risk(alike, "3", ["x", "z"])] == [found[0], found[2]]


def test_a_decision_from_before_risks_and_intervals_were_stated_opens(tmp_path):
    guard = {"metric": "length", "baseline": 1, "candidate": 1, "breach": None}
    trial = {"rival": "v0", "gain": 0.3, "lower_bound": 0.1, "margin": 0, "guards": [guard]}
    old = dict.fromkeys(("key", "reason", "candidate", "version_id", "champion_id"), "a") | {
        "outcome": "passed",
        "lineage": {"parent": None, "data_hash": "", "git_commit": None, "git_dirty": False},
        "validation": {},
        "try_number": 2,
        "trials": [trial | {"tasks_to_settle": None, "is_worse": False}],
    }
    (tmp_path / "decision.json").write_text(json.dumps(old))
    decision = Decision.read(tmp_path)
    assert (decision.trials[0].passed, decision.confidence(decision.trials[0])) == (True, "99.166%")


@pytest.mark.parametrize("risk", [0.025, 0.05 / 30])
@pytest.mark.parametrize("size", [100, 400, 1000])
def test_the_gain_that_is_announced_passes_the_exact_sign_test_4_times_in_5(size, risk):
    gain = provable_gain([*map(str, range(size))], HoldoutDesign(), GATE, risk)
    won, lost = (0.5 + gain / 2) ** 2, (0.5 - gain / 2) ** 2
    changed = np.arange(size + 1)
    chances = binom.sf(binom.isf(risk, changed + 1, 0.5), changed, won / (won + lost))
    assert chances @ binom.pmf(changed, size, won + lost) == pytest.approx(0.8, abs=0.04)


def test_families_and_a_margin_raise_the_gain_that_is_announced():
    ids = [*map(str, range(400))]
    alone = provable_gain(ids, HoldoutDesign(), GATE, 0.025)
    kin = HoldoutDesign(families={name: str(int(name) // 4) for name in ids})
    assert provable_gain(ids, kin, GATE, 0.025) == pytest.approx(2 * alone, rel=0.05)
    with_margin = provable_gain(ids, HoldoutDesign(), GateSettings(margin=0.1), 0.025)
    assert with_margin == pytest.approx(alone + 0.1)
    assert provable_gain(ids[:4], HoldoutDesign(), GATE, 0.025) is None
