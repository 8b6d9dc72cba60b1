"""Supervised fine-tuning on the best of a round's rollouts."""

import math
from collections.abc import Set

from etude.algorithms.grpo import are_tied, rewards_of
from etude.config.algorithm import EXPERT, AlgorithmSettings
from etude.schema.records import Credit, Rollout, Status, TrainingSignal


def choose(rollouts: list[Rollout], usable: Set[str], settings: AlgorithmSettings) -> Credit:
    fit = [rollout for rollout in rollouts if rollout.rollout_id in usable]
    chosen = {rollout.rollout_id for rollout in picked(fit, settings)}
    return {
        r.rollout_id: TrainingSignal() if r.rollout_id in chosen else "not_best" for r in rollouts
    }


def picked(rollouts: list[Rollout], settings: AlgorithmSettings) -> list[Rollout]:
    if settings.teacher == EXPERT and settings.min_reward is None:
        # Its lower rewards are those of the harder tasks.
        return best([r for r in rollouts if r.metrics.get("success") != 0], 1, None)
    return best(rollouts, settings.top_fraction, settings.min_reward)


def best(rollouts: list[Rollout], fraction: float, min_reward: float | None) -> list[Rollout]:
    """Those from `min_reward` up; or else the top fraction, with all that tie with its last."""
    # A failure's reward may be far below the rest, and would make every loss look good.
    rollouts = [rollout for rollout in rollouts if rollout.status is Status.SUCCEEDED]
    if not (rewards := sorted(rewards_of(rollouts), reverse=True)):
        return []
    if min_reward is None:
        min_reward = rewards[math.ceil(round(fraction * len(rewards), 9)) - 1]
        # When most rollouts lose, the top half holds losers too, and they are no examples.
        if fraction < 1 and are_tied([min_reward, rewards[-1]]):
            better = [reward for reward in rewards if not are_tied([reward, rewards[-1]])]
            min_reward = min(better, default=min_reward if min_reward > 0 else math.inf)
    return [r for r in rollouts if r.reward is not None and r.reward >= min_reward]
