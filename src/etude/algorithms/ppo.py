"""PPO: a value head says what each token was expected to earn, and GAE what it added."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, variance

from etude.algorithms.grpo import are_tied, rewards_of
from etude.config.algorithm import AlgorithmSettings
from etude.schema.records import Credit, Rollout, Sample, TrainingSignal

_EPSILON = 1e-8


def choose(rollouts: list[Rollout]) -> Credit:
    """It learns from tied groups too. If all tie, whitening would blow the head's errors up."""
    if len(rewards := rewards_of(rollouts)) > 1 and are_tied(rewards):
        return {rollout.rollout_id: "tied_rewards" for rollout in rollouts}
    return {rollout.rollout_id: TrainingSignal(reward=rollout.reward) for rollout in rollouts}


def with_advantages(
    samples: Sequence[Sample], values: Mapping[str, Sequence[float]], settings: AlgorithmSettings
) -> list[Sample]:
    """`values` are those of each sample's sampled tokens, before the round's first step.

    A rollout is one episode in the order of its calls, however they were merged into samples.
    """
    filled = [
        replace(
            sample,
            values=sample.spread(values[sample.sample_id]),
            returns=[0.0] * len(sample.input_ids),
            advantages=[0.0] * len(sample.input_ids),
        )
        for sample in samples
    ]
    episodes: dict[str, list[tuple[Sample, int]]] = defaultdict(list)
    for sample in filled:
        places = sample.at_sampled(range(len(sample.input_ids)))
        episodes[sample.rollout_id] += [(sample, at) for at in places]
    for episode in episodes.values():
        episode.sort(key=lambda token: (token[0].call_index[token[1]], token[1]))
        advantage = next_value = 0.0
        for sample, at in reversed(episode):
            surprise = sample.rewards[at] + settings.gamma * next_value - sample.values[at]
            advantage = surprise + settings.gamma * settings.gae_lambda * advantage
            next_value = sample.values[at]
            sample.advantages[at], sample.returns[at] = advantage, advantage + next_value
    _whiten([token for episode in episodes.values() for token in episode])
    return filled


def _whiten(tokens: list[tuple[Sample, int]]) -> None:
    found = [sample.advantages[at] for sample, at in tokens]
    mean, spread = fmean(found), ((variance(found) if found[1:] else 0) + _EPSILON) ** 0.5
    for sample, at in tokens:
        sample.advantages[at] = (sample.advantages[at] - mean) / spread
