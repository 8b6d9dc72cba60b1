import pytest

from etude.evaluation.scores import pair, summarize
from etude.schema.records import Status, failures_last
from tests.support.records import SCORING, make_rollout


def rollouts(*rewards, failures=1, status=Status.FAILED):
    earned = [make_rollout(f"s{n}", reward, str(n)) for n, reward in enumerate(rewards)]
    return earned + [
        make_rollout(f"f{n}", 0.0, str(len(rewards) + n), status) for n in range(failures)
    ]


@pytest.mark.parametrize("status", [Status.FAILED, Status.CONTEXT_EXCEEDED])
@pytest.mark.parametrize(
    ("rewards", "failure"), [((-5, -2), -5.5), ((-1, 1), -1.1), ((0, 1), 0), ((0.5, None), 0)]
)
def test_a_failure_scores_under_every_success_that_is_under_its_own_reward(
    rewards, failure, status
):
    once = failures_last(rollouts(*rewards, status=status))
    assert [rollout.reward for rollout in once] == pytest.approx([*rewards, failure])
    assert failures_last(once) == once


def test_failing_every_task_is_no_way_to_win():
    costly, failing = rollouts(-5, -5, failures=0), rollouts(failures=2)
    assert set(pair(costly, failing, 0.0).gains.values()) == {-0.5}
    assert summarize(failing, SCORING, earned=[-5, -5])["reward"] == -5.5
