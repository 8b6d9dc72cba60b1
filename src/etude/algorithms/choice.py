"""What the algorithm that the settings name learns from each of a round's rollouts."""

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

from etude.algorithms import dpo, empo2, gigpo, grpo, ppo, sft
from etude.config.algorithm import AlgorithmSettings
from etude.schema.memory import Memory
from etude.schema.records import Call, Credit, Rollout, Status, TrainingSignal

# Of the settings, these decide which samples a round gives.
KEYS = (
    "advantage",
    "step_weight",
    "step_discount",
    "tips_share",
    "off_policy_share",
    "novelty_weight",
    "weighting",
    "top_fraction",
    "min_reward",
    "file",
    "teacher",
)


def compares_groups(settings: AlgorithmSettings) -> bool:
    """Then `choose` needs the whole round, but reads neither tasks nor calls."""
    return settings.name in ("sft", "ppo") and not settings.file


def choose(
    rollouts: list[Rollout],
    calls: Mapping[str, list[Call]],
    settings: AlgorithmSettings,
    root: Path,
    memory: Memory | None = None,
) -> Credit:
    """`calls` holds the trainable ones, of the rollouts that made any."""
    if settings.name == "baseline":
        return {rollout.rollout_id: "baseline" for rollout in rollouts}
    if settings.file:
        return _all_examples(rollouts, settings)
    choices: Credit
    usable = set(calls)
    match settings.name:
        case "grpo":
            choices = grpo.choose(rollouts, usable, settings, root)
        case "gigpo":
            choices = gigpo.choose(rollouts, calls, settings)
        case "empo2":
            assert memory
            choices = empo2.choose(rollouts, calls, memory, settings, root)
        case "ppo":
            choices = ppo.choose(rollouts)
        case "sft":
            choices = sft.choose(rollouts, usable, settings)
        case "dpo":
            choices = dpo.choose(rollouts, usable)
        case _:
            choices = {rollout.rollout_id: "searched" for rollout in rollouts}
    for rollout in rollouts:
        if rollout.reward is None:
            is_success = rollout.status is Status.SUCCEEDED
            choices[rollout.rollout_id] = "no_reward" if is_success else rollout.status.value
        elif settings.trains_weights and rollout.rollout_id not in usable:
            choices[rollout.rollout_id] = "no_trainable_calls"
    return choices


def _all_examples(rollouts: list[Rollout], settings: AlgorithmSettings) -> Credit:
    """A file's row is a group, with the chosen reply first."""
    choices: Credit = {}
    for _, members in groupby(rollouts, lambda rollout: rollout.group_id):
        group = list(members)
        if reason := group[0].error:
            choices |= {rollout.rollout_id: reason for rollout in group}
        else:
            choices |= (
                dpo.lessons(*group)
                if settings.name == "dpo"
                else {group[0].rollout_id: TrainingSignal()}
            )
    return choices
