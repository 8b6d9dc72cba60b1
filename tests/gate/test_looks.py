"""Early stops and a slice's best past, in the rule alone."""

from dataclasses import replace

import pytest

from benchmarks.gate_rates import evaluation, run_test
from etude.config.gate import GateSettings
from etude.gate.forgetting import PastVersion
from etude.gate.looks import looks_at
from etude.gate.reasons import explain
from etude.gate.rule import Gate
from etude.schema.design import HoldoutDesign, SliceTasks

IDS = [*map(str, range(1000))]
DESIGN = HoldoutDesign([SliceTasks("kind", "few", IDS[:60]), SliceTasks("kind", "many", IDS[60:])])


def solves(tenths, of_few=None):
    share = {name: of_few if of_few is not None and int(name) < 60 else tenths for name in IDS}
    return {name: float(int(name) % 10 < share[name]) for name in IDS}


def tried(rival, candidate, past=(), rerun=None, **gate):
    """`past` has earlier champions' records, and `rerun` what they score now if that differs."""
    records = [
        PastVersion.of(str(at), evaluation("old", found, IDS).rollouts, DESIGN.slices)
        for at, found in enumerate(past)
    ]

    def again(name, ids):
        return evaluation(name, rerun or past[int(name)], ids)

    rule = Gate(GateSettings(**gate), DESIGN)
    return run_test(rule, rival, candidate, 0.002, past=records, rerun=again)


def test_looks_are_nested_samples_of_whole_families_that_share_the_risk():
    design = replace(DESIGN, families={name: str(int(name) // 4) for name in IDS})
    looks = looks_at(IDS, design)
    assert [1000 - look.unseen for look in looks] == [200, 500, 1000]
    assert sum(look.share for look in looks) == pytest.approx(1)
    assert set(looks[0].task_ids) < set(looks[1].task_ids) < set(looks[2].task_ids) == set(IDS)
    first = looks[0]
    assert {*map(len, first.design.clusters(dict.fromkeys(first.task_ids, 0)))} == {4}
    assert len(first.design.slices[0].task_ids) == 25
    assert set(looks_at(IDS[::-1], design)[0].task_ids) == set(first.task_ids)


def test_a_small_test_has_one_look_with_all_the_risk():
    [look] = looks_at(IDS[:399], HoldoutDesign())
    assert (look.task_ids, look.share, look.unseen) == (IDS[:399], 1, 0)


@pytest.mark.parametrize(
    ("candidate", "gate", "passed", "unseen"),
    [
        (solves(9), {}, True, 800),
        (solves(9), {"stop_early": False}, True, 0),
        (solves(2), {}, False, 800),
        # A slice or a guard that is in doubt gets the whole test.
        (solves(9) | {n: float(int(n) % 10 >= 5) for n in IDS[:60]}, {}, True, 0),
        (solves(9, of_few=3), {}, False, 0),
        (solves(9, of_few=3), {"no_veto": ["kind"]}, True, 800),
        (solves(9), {"guards": {"error_rate": {"max_rise": 0.001}}}, True, 0),
    ],
)
def test_it_stops_only_once_the_answer_is_clear(candidate, gate, passed, unseen):
    trial = tried(solves(4, of_few=5), candidate, **gate)
    assert (trial.passed, trial.unseen) == (passed, unseen)
    assert trial.risk == pytest.approx(0.002 * (0.025 if unseen else 0.95), rel=0.06)
    assert ("The other 800 were not run" in explain(trial, "v0", 1)) == (
        bool(unseen) and not passed
    )


def test_a_slice_is_held_to_its_best_past():
    sides, past = (solves(5, of_few=6), solves(9, of_few=6)), [solves(3, 7), solves(4, 9)]
    assert tried(*sides).passed
    trial = tried(*sides, past)
    assert not trial.passed
    assert "'kind: few' fell from 0.900 under 1 to 0.600 on 60" in explain(trial, "v0", 1)
    assert tried(*sides, past, no_veto=["kind"]).passed


def test_a_record_that_was_luck_or_another_judges_vetoes_nothing():
    trial = tried(solves(5, 6), solves(9, 6), [solves(4, 10)], rerun=solves(4, 6))
    assert (trial.passed, trial.slices[0].past.reward) == (True, 0.6)


def test_the_more_records_the_best_was_chosen_from_the_more_a_fall_must_show():
    sides, best = (solves(5, 7), solves(9, 7)), solves(4, 9) | dict.fromkeys(IDS[7:40:10], 0.0)
    best |= {"9": 1.0}
    assert not tried(*sides, [best]).passed
    assert tried(*sides, [best] + [solves(4, 7)] * 20).passed


def test_an_earlier_champion_that_cannot_run_again_is_named():
    old = PastVersion.of("old", evaluation("old", solves(4, 10), IDS).rollouts, DESIGN.slices)
    trial = run_test(Gate(GateSettings(), DESIGN), solves(5, 6), solves(9, 6), 0.002, past=[old])
    assert "than old, which failed to run again" in explain(trial, "the champion", 1)


def test_a_slice_may_recover_by_steps_and_give_up_an_old_guess():
    assert tried(solves(5, 2), solves(9, 5), [solves(4, 10)]).passed
    assert tried(solves(5, 7), solves(9, 7), [solves(0, 10)]).passed


def test_a_record_on_other_tasks_is_read_by_their_fields():
    old = evaluation("old", {"a": 1.0, "b": 0.0}, "ab").rollouts
    old = [replace(r, task={"kind": kind}) for r, kind in zip(old, ("Few", "many"), strict=True)]
    assert PastVersion.of("old", old, DESIGN.slices).means == {
        ("kind", "few"): 1,
        ("kind", "many"): 0,
    }
