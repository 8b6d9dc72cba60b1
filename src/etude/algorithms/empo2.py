"""EMPO² (Liu et al., 2026): GRPO that explores with its own tips, and learns to do without them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Literal

from etude.algorithms import grpo
from etude.config.algorithm import AlgorithmSettings
from etude.schema.memory import Memory, Tip
from etude.schema.records import Call, Credit, Rollout

Mode = Literal["without_tips", "tips_removed", "tips_kept"]

_MOST_STATES = 100_000


def mode_of(round_number: int, settings: AlgorithmSettings) -> Mode:
    """Counted from 1. Rounds take turns, since a draw would leave a short run's shares to luck."""
    with_tips, removed = (
        Fraction(share).limit_denominator(1000)
        for share in (settings.tips_share, settings.off_policy_share)
    )
    turn = math.floor(round_number * with_tips)
    if turn == math.floor((round_number - 1) * with_tips):
        return "without_tips"
    is_removed = math.ceil(turn * removed) > math.ceil((turn - 1) * removed)
    return "tips_removed" if is_removed else "tips_kept"


def states_reached(calls: list[Call]) -> list[str]:
    """Each once, so that walking in circles earns nothing. The first was given, and not reached."""
    return list(dict.fromkeys(call.state for call in calls))[1:]


def remember(memory: Memory, tips: list[Tip], reached: Iterable[str], size: int) -> Memory:
    """The memory after a round."""
    visits = dict(memory.visits)
    for state, count in (new := Counter(reached)).items():
        visits[state] = visits.pop(state, 0) + count
    return replace(
        memory,
        rounds=memory.rounds + 1,
        tips=[*memory.tips, *tips][-size:],
        visits=dict(list(visits.items())[-max(_MOST_STATES, len(new)) :]),
    )


def choose(
    rollouts: list[Rollout],
    calls: Mapping[str, list[Call]],
    memory: Memory,
    settings: AlgorithmSettings,
    root: Path,
) -> Credit:
    """`memory` has taken in this round, so no bonus depends on which episode came first."""

    def with_bonus(rollout: Rollout) -> Rollout:
        if rollout.reward is None or rollout.status.is_policy_failure:
            return rollout
        reached = states_reached(calls.get(rollout.rollout_id, []))
        bonus = math.fsum(1 / memory.visits[state] for state in reached)
        return replace(rollout, reward=rollout.reward + settings.novelty_weight * bonus)

    choices = grpo.choose([*map(with_bonus, rollouts)], set(calls), settings, root)
    drops_tips = mode_of(memory.rounds, settings) == "tips_removed"
    return {
        name: signal if isinstance(signal, str) else replace(signal, drops_tips=drops_tips)
        for name, signal in choices.items()
    }
