"""Places the charts' marks. Positions are percentages, so a chart fits any width of screen."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from etude.evaluation.results import VersionResult
from etude.gate.decision import Comparison
from etude.schema.records import Json

_TICKS = 8  # at most
_LABELS = 12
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

Interval = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """A chart's range of values."""

    low: float
    high: float

    @staticmethod
    def around(values: Collection[float]) -> "Axis":
        low, high = min(values), max(values)
        if math.isclose(low, high, abs_tol=1e-9):
            low, high = min(low, 0), max(high, 1)
        room = (high - low) / 10
        return Axis(low - room, high + room)

    @property
    def ticks(self) -> list[float]:
        """The round numbers in the range."""
        least = (self.high - self.low) / _TICKS
        unit = 10 ** math.floor(math.log10(least))
        step = next(unit * size for size in (1, 2, 5, 10) if unit * size >= least)
        first, last = math.ceil(self.low / step), math.floor(self.high / step)
        return [step * number for number in range(first, last + 1)]

    def along(self, value: float) -> float:
        return 100 * (value - self.low) / (self.high - self.low)

    def down(self, value: float) -> float:
        return 100 - self.along(value)


@dataclass(frozen=True)
class CurvePoint:
    """One version's mark on a curve."""

    name: str
    x: float
    value: float
    interval: Interval | None
    parent: "CurvePoint | None"


@dataclass(frozen=True)
class Curve:
    """A value for each version, with the rivals' as level lines."""

    axis: Axis
    points: list[CurvePoint]
    levels: dict[str, float]

    @property
    def labelled(self) -> list[CurvePoint]:
        return self.points[:: math.ceil(len(self.points) / _LABELS)]


def learning_curve(
    scores: Mapping[str, Json], parents: Mapping[str, str], levels: dict[str, float]
) -> Curve:
    rewards = {name: score["reward"] for name, score in scores.items()}
    intervals = {
        name: (score["reward_low"], score["reward_high"])
        for name, score in scores.items()
        if "reward_low" in score
    }
    ends = [end for interval in intervals.values() for end in interval]
    axis = Axis.around([*rewards.values(), *ends, *levels.values()])
    return Curve(axis, _points(rewards, intervals, parents), levels)


def length_curve(lengths: Mapping[str, float], parents: Mapping[str, str]) -> Curve:
    return Curve(Axis(0, 1.15 * max(1, *lengths.values())), _points(lengths, {}, parents), {})


def _points(
    values: Mapping[str, float], intervals: Mapping[str, Interval], parents: Mapping[str, str]
) -> list[CurvePoint]:
    """Gives each version a column of its own, since two branches may be at the same step."""
    points: dict[str, CurvePoint] = {}
    for column, (name, value) in enumerate(values.items()):
        ancestor = name
        # `tune` may leave versions unevaluated.
        while ancestor in parents and ancestor not in points:
            ancestor = parents[ancestor]
        x = 100 * (column + 0.5) / len(values)
        points[name] = CurvePoint(name, x, value, intervals.get(name), points.get(ancestor))
    return list(points.values())


@dataclass(frozen=True)
class GainMark:
    """The candidate's gain over one rival."""

    rival: str
    mean: float
    interval: Interval | None
    trial: Comparison | None  # None if the gate had nothing to try


@dataclass(frozen=True)
class GainChart:
    """The gains over all rivals, on one axis."""

    axis: Axis
    gains: list[GainMark]


def gain_chart(metrics: Json, trials: list[Comparison], margin: float) -> GainChart | None:
    """The gains, from that over the rival that decided it on. None if nothing was tested."""
    if metrics["gain"] is None or metrics["best"] == metrics["baseline"]:
        return None
    others = {trial.rival: trial for trial in trials}
    rival, interval = metrics["baseline"], (metrics["gain_low"], metrics["gain_high"])
    first = GainMark(rival, metrics["gain"], interval, others.pop(rival, None))
    gains = [first, *(GainMark(trial.rival, trial.gain, None, trial) for trial in others.values())]
    marks = [0, margin, *interval, *(mark for t in trials for mark in (t.gain, t.lower_bound))]
    return GainChart(Axis.around(marks), gains)


@dataclass(frozen=True)
class BarSegment:
    """One part of a bar that shows where the rollouts or the time went."""

    key: str
    meaning: str
    amount: float
    start: float  # these two are percentages
    size: float


def ledger(results: Collection[VersionResult]) -> list[BarSegment]:
    left_out = sum((result.left_out for result in results), Counter[str]())
    trained = sum(result.trained for result in results)
    meanings = {"trained": "The model learned from it", **_REASONS}
    return _shares({"trained": trained, **dict(left_out.most_common())}, meanings)


def time_spent(results: Collection[VersionResult]) -> list[BarSegment]:
    return _shares({key: sum(r.seconds[key] for r in results) for key in _ACTIVITIES}, _ACTIVITIES)


def _shares(amounts: dict[str, float], meanings: dict[str, str]) -> list[BarSegment]:
    total, start, shares = sum(amounts.values()) or 1, 0.0, []
    for key, amount in amounts.items():
        shares.append(BarSegment(key, meanings.get(key, ""), amount, start, 100 * amount / total))
        start += shares[-1].size
    return shares
