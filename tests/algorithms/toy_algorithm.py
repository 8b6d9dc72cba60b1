"""REINFORCE with a constant baseline: a whole algorithm in one file."""

from etude.algorithms.base import TrainingSignal
from etude.algorithms.policy_gradient import PolicyGradient, PolicyGradientSettings


class ReinforceSettings(PolicyGradientSettings):
    bar: float = 0.5


class Reinforce(PolicyGradient):
    settings: ReinforceSettings

    def assign_credit(self, batch):
        return {
            rollout.rollout_id: TrainingSignal(advantage=rollout.reward - self.settings.bar)
            for rollout in batch.rollouts
            if rollout.reward is not None
        }
