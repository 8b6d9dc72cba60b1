"""Where the rollouts and the time went, as shares of a whole."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from etude.evaluation.results import VersionResult

_REASONS = {
    "tied_rewards": "Its whole group had one reward",
    "alone_in_group": "No other in its group had a reward",
    "no_trainable_calls": "It made no trainable call",
    "no_reward": "It returned no reward",
    "errored": "It raised an error",
    "timed_out": "It passed its deadline",
    "unresponsive": "It lost its runner",
    "cancelled": "It was cancelled",
    "not_best": "It was not among the best",
    "unpaired": "No other in its group was left to pair it with",
    "too_long": "The example does not fit the model's context",
    "held_out": "The example is a validation or test task",
    "same_replies": "The pair's two replies are the same",
    "searched": "A search read it, and changed no weights",
    "baseline": "The algorithm trains nothing",
}
_ACTIVITIES = {
    "collect": "Rollouts on training tasks",
    "train": "Updates of the weights",
    "evaluate": "Rollouts on validation tasks",
}


@dataclass(frozen=True)
class Share:
    key: str
    meaning: str
    amount: float
    start: float  # these two are percentages
    size: float


def ledger(results: Collection[VersionResult]) -> list[Share]:
    left_out = sum((result.left_out for result in results), Counter[str]())
    trained = sum(result.trained for result in results)
    meanings = {"trained": "The model learned from it", **_REASONS}
    return _shares({"trained": trained, **dict(left_out.most_common())}, meanings)


def time_spent(results: Collection[VersionResult]) -> list[Share]:
    return _shares({key: sum(r.seconds[key] for r in results) for key in _ACTIVITIES}, _ACTIVITIES)


def _shares(amounts: dict[str, float], meanings: dict[str, str]) -> list[Share]:
    total, start, shares = sum(amounts.values()) or 1, 0.0, []
    for key, amount in amounts.items():
        shares.append(Share(key, meanings.get(key, ""), amount, start, 100 * amount / total))
        start += shares[-1].size
    return shares
