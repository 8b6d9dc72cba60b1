"""GiGPO: a step is also good if more followed it than followed others from the same state."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from etude.algorithms import grpo
from etude.config.algorithm import AlgorithmSettings
from etude.schema.records import Call, Credit, Rollout, TrainingSignal, rewards_by_call


def choose(
    rollouts: list[Rollout], calls: Mapping[str, list[Call]], settings: AlgorithmSettings
) -> Credit:
    """A group whose episodes tie still has signal if some got there sooner."""
    estimate, choices = grpo.estimator(settings.advantage), Credit()
    of_episodes = grpo.advantages(rollouts, estimate)
    for group in grpo.groups_of(rollouts):
        visits: dict[str, list[tuple[Call, Rollout]]] = defaultdict(list)
        for rollout in group:
            made, later = calls.get(rollout.rollout_id, []), 0.0
            rewards = rewards_by_call(made, rollout.reward) if made else {}
            for call in reversed(made):
                later = rewards[call.index] + settings.step_discount * later
                if rollout.status.is_policy_failure:
                    # Neither a discount nor the steps before it make a failure any better.
                    later = min(later, rollout.reward or 0.0)
                visits[call.state].append((call, replace(rollout, reward=later)))
        gains: dict[str, dict[int, float]] = defaultdict(dict)
        for steps in visits.values():
            for (call, _), gain in zip(steps, estimate([r for _, r in steps]), strict=True):
                episode = of_episodes[call.rollout_id]
                gains[call.rollout_id][call.index] = episode + settings.step_weight * gain
        has_signal = any(any(by_call.values()) for by_call in gains.values())
        reason = "tied_rewards" if group[1:] else "alone_in_group"
        for rollout in group:
            signal = TrainingSignal(advantage=gains[rollout.rollout_id])
            choices[rollout.rollout_id] = signal if has_signal and group[1:] else reason
    return choices
