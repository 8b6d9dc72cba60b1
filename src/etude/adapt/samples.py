"""Calls to token samples, and the ledger that accounts for every rollout."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from etude.schema.records import Call, Ledger, Rollout, Sample, Status


def calls_by_rollout(calls: Iterable[Call]) -> dict[str, list[Call]]:
    grouped = defaultdict(list)
    for call in sorted(calls, key=lambda call: call.index):
        grouped[call.rollout_id].append(call)
    return grouped


def to_samples(
    rollouts: list[Rollout],
    calls: dict[str, list[Call]],
    advantages: dict[str, float],
) -> tuple[list[Sample], Ledger]:
    """`advantages` holds every rollout that has a reward; `calls` is by rollout too."""
    scored = Counter(rollout.group_id for rollout in rollouts if rollout.reward is not None)
    trainable = {
        rollout.rollout_id: [call for call in calls.get(rollout.rollout_id, []) if call.trainable]
        for rollout in rollouts
    }
    with_signal = {
        rollout.group_id
        for rollout in rollouts
        if advantages.get(rollout.rollout_id) and trainable[rollout.rollout_id]
    }

    def reason_to_leave_out(rollout: Rollout) -> str | None:
        if rollout.reward is None:
            return "no_reward" if rollout.status is Status.SUCCEEDED else rollout.status.value
        if not trainable[rollout.rollout_id]:
            return "no_trainable_calls"
        if scored[rollout.group_id] == 1:
            return "alone_in_group"
        return None if rollout.group_id in with_signal else "tied_rewards"

    samples: list[Sample] = []
    left_out: Counter[str] = Counter()
    trained = 0
    for rollout in rollouts:
        if reason := reason_to_leave_out(rollout):
            left_out[reason] += 1
        else:
            trained += 1
            samples += merge_calls(
                rollout, trainable[rollout.rollout_id], advantages[rollout.rollout_id]
            )
    breaks = sum(prefix_breaks(trainable[name]) for name in {s.rollout_id for s in samples})
    return samples, Ledger(len(rollouts), trained, dict(left_out), breaks)


def merge_calls(rollout: Rollout, calls: list[Call], advantage: float) -> list[Sample]:
    samples = []
    for number, chain in enumerate(_chains(calls)):
        sample = Sample(f"{rollout.rollout_id}.{number}", rollout.rollout_id, rollout.group_id)
        for call in chain:
            _append(sample, call, advantage)
        samples.append(sample)
    return samples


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


def _append(sample: Sample, call: Call, advantage: float) -> None:
    context = call.prompt_ids[len(sample.input_ids) :]
    given, sampled = len(context), len(call.completion_ids)
    sample.input_ids.extend(context + call.completion_ids)
    sample.loss_mask.extend([False] * given + [True] * sampled)
    sample.loss_weight.extend([0.0] * given + [1.0] * sampled)
    sample.call_index.extend([-1] * given + [call.index] * sampled)
    sample.temperature.extend([1.0] * given + [call.temperature] * sampled)
    sample.top_p.extend([1.0] * given + [call.sampling["top_p"]] * sampled)
    sample.logprobs.extend([0.0] * given + call.logprobs)
    sample.advantages.extend([0.0] * given + [advantage] * sampled)
