"""The baseline, which collects and evaluates, and learns nothing."""

from etude.algorithms.base import Algorithm, Credit, RolloutBatch
from etude.config.components import AlgorithmSettings


class BaselineSettings(AlgorithmSettings):
    def check_foreign(self, key: str) -> None:
        """Takes any algorithm's keys, so that one word turns a run into its baseline."""


class Baseline(Algorithm):
    """An algorithm that leaves every rollout out."""

    settings: BaselineSettings
    trains_weights = False

    def assign_credit(self, batch: RolloutBatch) -> Credit:
        return {rollout.rollout_id: "baseline" for rollout in batch.rollouts}

    credit = assign_credit
