"""What a run's snapshot says of production: how much was served and rated, and how it scored."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from etude.config.plans import TasksPlan
from etude.data.fields import flattened
from etude.data.questions import FEW_VALUES
from etude.data.slices import Slice, is_called, labels_of
from etude.evaluation.scores import estimate_mean, mean_of
from etude.schema.files import read_json
from etude.schema.layout import Project
from etude.schema.records import Json
from etude.schema.tables import iter_rows
from etude.schema.traffic import GOOD_ABOVE, Episode
from etude.traffic.episodes import EpisodeRow
from etude.traffic.snapshot import days_of, read_rows

_COLUMNS = [name for name in EpisodeRow._fields if name != "episode"]
_DISLIKED = 8
# A slice's name outlasts an erasure in the trackers, so it must be no one person's.
_FEWEST_VOTERS = 5
_MOST_NAMED_VALUES = 200
# As in Agresti and Coull's interval, or a few thumbs that agree would leave no doubt.
_PLUS_FOUR = [[0.0], [0.0], [1.0], [1.0]]
_PREFIXES = {"people": "score", "model": "model_score"}


@dataclass
class TrafficGroup:
    """The episodes of one day, version or slice."""

    counts: Counter[str] = field(default_factory=Counter)
    voters: set[str] = field(default_factory=set)  # no more than it takes to show a slice
    # By who labelled them, and then by voter, since one person's scores depend on one another.
    scores: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    def add(self, row: Json) -> None:
        counts, labeller = self.counts, row["labelled_by"]
        counts["episodes"] += 1
        counts["calls"] += row["calls"]
        counts["rated"] += labeller == "people"
        counts["model_labelled"] += labeller == "model"
        counts["corrected"] += row["is_corrected"]
        counts["commented"] += bool(row["comment"])
        if len(self.voters) < _FEWEST_VOTERS:
            self.voters.add(row["voter"])
        if row["score"] is not None and not row["is_capped"]:
            self.scores.setdefault(labeller, {}).setdefault(row["voter"], []).append(row["score"])

    @cached_property
    def figures(self) -> dict[str, float]:
        """The counts, `rated_share`, and any `score` and `model_score` with `_low` and `_high`."""
        figures = {**self.counts, "rated_share": self.counts["rated"] / self.counts["episodes"]}
        for labeller, by_voter in self.scores.items():
            name, clusters = _PREFIXES[labeller], [*by_voter.values()]
            mean, wide = mean_of(clusters), estimate_mean(clusters + _PLUS_FOUR)
            low, high = max(min(wide.low, mean), 0), min(max(wide.high, mean), 1)
            figures |= {name: mean, f"{name}_low": low, f"{name}_high": high}
        return figures


@dataclass(frozen=True)
class Disliked:
    """An episode that its user scored low, or corrected."""

    episode: Episode
    comment: str | None


@dataclass(frozen=True)
class TrafficSummary:
    """A snapshot's figures, on the whole and in groups."""

    whole: TrafficGroup
    days: dict[str, TrafficGroup]
    versions: dict[str, TrafficGroup]  # in the order in which they first served
    slices: dict[Slice, TrafficGroup]
    judge: Json  # how it agrees with people, if there is one: `count`, `share` and `kappa`
    disliked: list[Disliked]  # of the training split, since a held-out one is no test once read


def summarize_traffic(project: Project) -> TrafficSummary | None:
    """The summary of the run's snapshot, or None if it did not learn from traffic."""
    if not (files := days_of(project.snapshot)):
        return None
    whole, slices = TrafficGroup(), _Slices(TasksPlan.read(project.plan("tasks")).slices)
    days, versions = (defaultdict[str, TrafficGroup](TrafficGroup) for _ in range(2))
    worst: list[Json] = []
    for file in files:
        for row in iter_rows(file, *_COLUMNS):
            for group in (whole, days[file.stem], versions[row["version"]], *slices.of(row)):
                group.add(row)
            if _is_disliked(row):
                worst.append(row)
        worst = _worst(worst)
    ids = [row["episode_id"] for row in worst]
    rows = sorted(read_rows(project.snapshot, ids), key=lambda row: ids.index(row.episode_id))
    disliked = [
        Disliked(Episode.from_task({"episode": json.loads(row.episode)}), row.comment)
        for row in rows
    ]
    judge = (read_json(project.traffic_summary).get("judge") or {}).get("agreement", {})
    return TrafficSummary(whole, {**days}, {**versions}, slices.shown(), judge, disliked)


class _Slices:
    """Groups by the values of metadata keys: those that are named, and those that have few."""

    def __init__(self, named: list[str]) -> None:
        self._named = named
        self._groups: dict[str, dict[str, TrafficGroup]] = defaultdict(dict)
        self._too_many: set[str] = set()

    def of(self, row: Json) -> Iterator[TrafficGroup]:
        for key, value in flattened(json.loads(row["metadata"])).items():
            for label in [] if key in self._too_many else labels_of(value):
                if label not in (groups := self._groups[key]):
                    groups[label] = TrafficGroup()
                    is_named = any(is_called(f"metadata.{key}", name) for name in self._named)
                    if len(groups) > (_MOST_NAMED_VALUES if is_named else FEW_VALUES):
                        self._too_many.add(key)
                yield groups[label]

    def shown(self) -> dict[Slice, TrafficGroup]:
        return {
            (key, label): group
            for key in sorted(self._groups.keys() - self._too_many)
            for label, group in sorted(self._groups[key].items())
            if len(group.voters) >= _FEWEST_VOTERS
        }


def _is_disliked(row: Json) -> bool:
    is_rated = row["labelled_by"] == "people" and row["score"] is not None
    return bool(is_rated and row["split"] == "train" and row["score"] < GOOD_ABOVE)


def _worst(rows: list[Json]) -> list[Json]:
    """One for each voter: the lowest scores, then those that say why, and then the newest."""
    rows.sort(key=lambda r: (r["score"], not (r["comment"] or r["is_corrected"]), -r["at"]))
    by_voter: dict[str, Json] = {}
    for row in rows:
        by_voter.setdefault(row["voter"], row)
    return [*by_voter.values()][:_DISLIKED]
