"""Records with everything filled in that a test does not care about."""

from pathlib import Path

from etude.algorithms.base import RolloutBatch
from etude.algorithms.registry import algorithm_of
from etude.config.components import AlgorithmSettings
from etude.config.plans import EvaluatePlan
from etude.config.settings import TaskSettings
from etude.schema.records import Call, Rollout, Status
from etude.training.samples import to_samples, trainable_calls


def make_rollout(rollout_id, reward=None, group="g", status=Status.SUCCEEDED, **others):
    fields = {
        "task_id": group,
        "version": "v0",
        "split": "train",
        "round": 0,
        "seed": 0,
        "task": {},
    }
    return Rollout(rollout_id, group_id=group, reward=reward, status=status, **fields | others)


def adapted(rollouts, calls, root=Path(), **algorithm):
    """Samples and the ledger, from calls by rollout."""
    chosen, trainable = (
        algorithm_of(AlgorithmSettings.of(**algorithm), root),
        trainable_calls(calls),
    )
    credit = chosen.credit(RolloutBatch(rollouts, trainable))
    return to_samples(rollouts, trainable, credit, chosen.weighting)


def make_call(rollout_id, index, prompt, reply, top_p=1.0, **others):
    fields = {
        "attempt": 1,
        "model": "tiny",
        "weights_id": "w",
        "trainable": True,
        "messages": [],
        "response": {},
        "logprobs": [-0.5] * len(reply),
        "temperature": 1.0,
        "sampling": {"top_p": top_p},
        "finish_reason": "stop",
        "started_at": 0.0,
        "ended_at": 1.0,
    }
    return Call(rollout_id, index=index, prompt_ids=prompt, completion_ids=reply, **fields | others)


# Only what scoring reads: a failure earns 0, and 1 is a pass.
SCORING = EvaluatePlan.model_construct(
    task=TaskSettings(agent="a.py:f"), pass_reward=1.0, split_by=None
)
