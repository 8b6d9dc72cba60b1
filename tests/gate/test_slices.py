import itertools

import pytest
from scipy.stats import binomtest

from etude.config.gate import GateSettings
from etude.gate.reasons import explain
from etude.gate.rule import Gate
from etude.gate.vetoes import chance_of_such_a_fall
from etude.schema.design import HoldoutDesign, SliceTasks
from tests.gate.test_rule import scored, wins


@pytest.mark.parametrize(("lost", "won"), [(7, 0), (12, 2), (30, 25), (1100, 1000)])
def test_on_wins_and_losses_it_is_the_sign_test(lost, won):
    expected = binomtest(won, lost + won, alternative="less").pvalue
    assert chance_of_such_a_fall([-1] * lost + [0] * 9 + [1] * won) == pytest.approx(expected)


def test_it_is_the_share_of_all_changes_of_sign_that_fall_as_far():
    gains = [-1, -0.5, -0.5, -0.25, -1, 0.05, 0.1, -0.75, 0.5]
    signs = list(itertools.product((1, -1), repeat=len(gains)))
    sums = [sum(s * gain for s, gain in zip(some, gains, strict=True)) for some in signs]
    expected = sum(total <= sum(gains) + 1e-9 for total in sums) / len(sums)
    assert chance_of_such_a_fall(gains) == pytest.approx(expected)


def test_the_size_of_a_change_counts():
    assert chance_of_such_a_fall([-1] * 10 + [0.001] * 15) < 0.01
    assert chance_of_such_a_fall([1] * 5 + [-0.001] * 20) == 1


def design(extras=0):
    ids = [str(number) for number in range(200)]
    slices = [SliceTasks("kind", "few", ids[:20]), SliceTasks("kind", "many", ids[20:])]
    return HoldoutDesign([*slices, SliceTasks("kind", "none", [])], ids[:extras])


def test_a_slice_that_falls_vetoes_any_gain_unless_its_field_is_excused():
    sides = scored("v0", [1] * 20 + [0] * 180), scored("v1", [0] * 20 + [1] * 180)
    trial = Gate(GateSettings(), design()).compare(*sides, 0.025)
    assert trial.lower_bound > 0.6
    assert not trial.passed
    assert "but the slice 'kind: few' fell from 1.000 to 0.000 on 20" in explain(trial, "v0", 1)
    excused = Gate(GateSettings(no_veto=["kind"]), design()).compare(*sides, 0.025)
    assert excused.passed
    assert [(check.tasks, check.candidate) for check in excused.slices] == [
        (20, 0),
        (180, 1),
        (0, None),
    ]


def test_tasks_that_were_drawn_for_a_small_slice_do_not_carry_the_whole():
    sides = scored("v0", [0] * 200), scored("v1", [1] * 20 + [0] * 180)
    assert Gate(GateSettings(), design()).compare(*sides, 0.025).passed
    trial = Gate(GateSettings(), design(extras=19)).compare(*sides, 0.025)
    assert (trial.passed, trial.gain) == (False, pytest.approx(1 / 181))


@pytest.mark.parametrize(
    ("field", "on_yes", "kept", "passes"),
    [
        ("label", 0, 85, True),
        ("label", 0, 55, False),
        ("label", 60, 85, False),
        ("tasks", 0, 85, False),
    ],
)
def test_a_classifier_may_give_up_some_of_the_one_label_that_its_rival_guesses(
    field, on_yes, kept, passes
):
    ids = [str(number) for number in range(200)]
    halves = HoldoutDesign(
        [SliceTasks(field, "no", ids[:100]), SliceTasks(field, "yes", ids[100:])]
    )
    sides = scored("v0", wins(100) + wins(on_yes)), scored("v1", wins(kept) + wins(100))
    trial = Gate(GateSettings(), halves).compare(*sides, 0.025)
    assert (trial.lower_bound > 0, trial.passed) == (True, passes)
