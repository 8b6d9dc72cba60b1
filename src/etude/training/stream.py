"""Rounds that are sampled while earlier ones are trained on."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from etude.collection.collector import RolloutCollector
from etude.collection.record import write_rollouts
from etude.collection.rounds import comment_on, pattern_of, policy_of, requests_of
from etude.config.plans import TrainPlan
from etude.schema.layout import CALLS_FILE, Project
from etude.schema.tables import TASKS, read_columns
from etude.schema.version import Version


class AsyncRounds:
    """Tasks are requested `train.max_staleness` rounds ahead, and no further.

    A round is the first groups that are whole, so a slow one holds nothing up.
    """

    def __init__(
        self, project: Project, plan: TrainPlan, name: str, collector: RolloutCollector
    ) -> None:
        assert plan.later_rounds
        self._root, self._collector = project.root, collector
        self._plan, self._train = plan.later_rounds, plan.train
        parent = project.checkpoint(plan.parent)
        self._pool = list(TASKS.read(project.tasks("train")))
        self._cursor = Version.read(parent).cursor
        # The parent's, since no id may follow from weights that depend on timing.
        self._pattern = pattern_of(self._plan, parent, name, 0)
        self._rounds_requested = 1

    def sample_with(self, checkpoint: Path, rounds_finished: int) -> None:
        rounds = min(rounds_finished + self._train.max_staleness + 1, self._train.online_steps)
        size, requested = self._plan.collect.tasks, []
        for number in range(self._rounds_requested, rounds):
            first, pattern = self._cursor + number * size, replace(self._pattern, round=number)
            requested += requests_of(self._plan, self._pool, pattern, range(first, first + size))
        self._collector.request(requested, policy_of(self._plan, self._root, checkpoint))
        self._rounds_requested = rounds

    def collect(self, number: int, out: Path) -> None:
        collector, size = self._collector, self._plan.collect.tasks
        collector.wait(f"groups for round {number + 1}", size, lambda: len(self._whole_groups()))
        taken = collector.take([name for group in self._whole_groups()[:size] for name in group])
        write_rollouts(
            collector.store, collector.queue, [replace(r, round=number) for r in taken], out
        )
        comment_on(taken)

    def _whole_groups(self) -> list[list[str]]:
        """The oldest first."""
        groups = defaultdict(list)
        for name, rollout in self._collector.requested.items():
            groups[rollout.group_id].append(name)
        return [
            group for group in groups.values() if all(n in self._collector.ended for n in group)
        ]


def lags_in(rollouts: Path, weights: list[str]) -> dict[str, int]:
    """By rollout, how many rounds its oldest trained call is behind the last of `weights`."""
    behind = {name: len(weights) - number for number, name in enumerate(weights, 1)}
    lags: dict[str, int] = defaultdict(int)
    calls = read_columns(rollouts / CALLS_FILE, "rollout_id", "weights_id", "trainable")
    for call in calls.to_pylist():
        if call["trainable"]:
            # Weights are unknown if their save was damaged, and training again rounded otherwise.
            lag = behind.get(call["weights_id"], len(weights))
            lags[call["rollout_id"]] = max(lags[call["rollout_id"]], lag)
    return dict(lags)
