"""Calls to token samples, and the ledger that accounts for every rollout."""

from collections import Counter
from dataclasses import replace

from etude.algorithms.base import Credit, TrainingSignal, Weighting
from etude.schema.records import Call, Ledger, Rollout, Sample, rewards_by_call


def trainable_calls(calls: dict[str, list[Call]]) -> dict[str, list[Call]]:
    """Of the rollouts that have any."""
    found = {name: [call for call in made if call.trainable] for name, made in calls.items()}
    return {name: made for name, made in found.items() if made}


def to_samples(
    rollouts: list[Rollout],
    calls: dict[str, list[Call]],
    credit: Credit,
    weighting: Weighting = "token",
) -> tuple[list[Sample], Ledger]:
    """`calls` holds each rollout's trainable ones."""
    samples: list[Sample] = []
    left_out: Counter[str] = Counter()
    trained = breaks = 0
    for rollout in rollouts:
        if isinstance(signal := credit[rollout.rollout_id], str):
            left_out[signal] += 1
        else:
            made = calls[rollout.rollout_id]
            made = [_without_tips(call) for call in made] if signal.drops_tips else made
            samples += merge_calls(rollout, made, signal, weighting)
            trained, breaks = trained + 1, breaks + prefix_breaks(made)
    _weigh_pairs_alike(samples)
    return samples, Ledger(len(rollouts), trained, dict(left_out), breaks)


def _without_tips(call: Call) -> Call:
    """Its log-probabilities stay those that it was sampled with."""
    return replace(call, prompt_ids=call.prompt_ids_without_tips) if call.tips else call


def merge_calls(
    rollout: Rollout, calls: list[Call], signal: TrainingSignal, weighting: Weighting = "token"
) -> list[Sample]:
    tokens, samples = sum(len(call.completion_ids) for call in calls), []
    rewards = rewards_by_call(calls, signal.reward)
    for number, chain in enumerate(_chains(calls)):
        sample = Sample(
            f"{rollout.rollout_id}.{number}",
            rollout.rollout_id,
            rollout.group_id,
            pair_id=signal.pair_id,
            is_chosen=signal.is_chosen,
            off_policy=signal.drops_tips and any(call.tips for call in chain),
        )
        for call in chain:
            sharing = {"token": 1, "call": len(call.completion_ids), "rollout": tokens}[weighting]
            gain = signal.advantage
            advantage = gain[call.index] if isinstance(gain, dict) else gain
            _append(sample, call, 1 / sharing, advantage, rewards.get(call.index))
        samples.append(sample)
    return samples


def _weigh_pairs_alike(samples: list[Sample]) -> None:
    paired, tokens = [sample for sample in samples if sample.pair_id], Counter[str | None]()
    for sample in paired:
        tokens[sample.pair_id] += sum(sample.loss_mask)
    for sample in paired:
        sample.loss_weight[:] = [counts / tokens[sample.pair_id] for counts in sample.loss_mask]


def prefix_breaks(calls: list[Call]) -> int:
    """How many calls could not go on from their own agent's last one."""
    return len(_chains(calls)) - len({call.agent for call in calls})


def _chains(calls: list[Call]) -> list[list[Call]]:
    """A call follows its agent's last only if its prompt starts with exactly that one's ids."""
    chains: list[list[Call]] = []
    latest: dict[str | None, list[Call]] = {}
    for call in calls:
        chain = latest.get(call.agent, [])
        ids = chain[-1].prompt_ids + chain[-1].completion_ids if chain else []
        if not chain or call.prompt_ids[: len(ids)] != ids:
            chains.append(chain := [])
            latest[call.agent] = chain
        chain.append(call)
    return chains


def _append(
    sample: Sample, call: Call, weight: float, advantage: float | None, reward: float | None
) -> None:
    context = call.prompt_ids[len(sample.input_ids) :]
    given, sampled = len(context), len(call.completion_ids)
    # Only a policy gradient is about the distribution that the reply was drawn from.
    is_on_policy = (advantage, reward) != (None, None)
    temperature, top_p = (call.temperature, call.sampling["top_p"]) if is_on_policy else (1.0, 1.0)
    sample.input_ids.extend(context + call.completion_ids)
    sample.loss_mask.extend([False] * given + [True] * sampled)
    sample.loss_weight.extend([0.0] * given + [weight] * sampled)
    sample.call_index.extend([-1] * given + [call.index] * sampled)
    sample.temperature.extend([1.0] * given + [temperature] * sampled)
    sample.top_p.extend([1.0] * given + [top_p] * sampled)
    if is_on_policy:
        sample.logprobs.extend([0.0] * given + call.logprobs)
    if advantage is not None:
        sample.advantages.extend([0.0] * given + [advantage] * sampled)
    if reward is not None:
        sample.rewards.extend([0.0] * (given + sampled - 1) + [reward])
