"""All that the trackers show of a run, as data that outlasts the run's files."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from etude.schema.errors import InputError
from etude.schema.files import FORMAT_VERSION, read_json, unreadable, write_text
from etude.schema.identity import digest
from etude.schema.records import Json

log = logging.getLogger(__name__)

_HINT = "Restore it from runs/_history, or delete it."

Axis = Literal["version", "step", "tokens", "day"]


class MetricSeries(BaseModel, frozen=True):
    """One metric's values along an axis."""

    axis: Axis
    values: dict[int, float]


Metrics = dict[str, MetricSeries]


class TraceSpan(BaseModel, frozen=True):
    """One step of a traced rollout."""

    name: str
    kind: str  # one of MLflow's span types
    parent: int | None  # a position among the trace's spans
    started_at: float
    ended_at: float
    inputs: Any = None
    outputs: Any = None
    attributes: Json = {}
    error: str | None = None


class Trace(BaseModel, frozen=True):
    """A rollout as the trackers show it."""

    tags: dict[str, str]  # which rollout it is
    reward: float | None
    spans: list[TraceSpan]  # the first is the whole rollout; none once it is erased
    stamp: str | None = None  # whose traffic it shows


class RunHeader(BaseModel, frozen=True):
    """What is known of a run or a version before it has any result."""

    key: str
    name: str
    params: dict[str, str]


class VersionRecord(BaseModel, frozen=True):
    """One version's params, metrics and sample of traces."""

    heading: RunHeader
    version_id: str | None = None  # None while it is trained
    is_on_trunk: bool  # a side branch has the same steps as other versions
    metrics: Metrics
    seconds: float = 0.0
    traces: list[Trace] = []

    @property
    def run_metrics(self) -> Metrics:
        """Its part of the whole run's curves."""
        return {n: s for n, s in self.metrics.items() if self.is_on_trunk or s.axis == "version"}


class ModelVersionRecord(BaseModel, frozen=True):
    """The gate's candidate, with the tags that it gets in the model registry."""

    name: str
    version_id: str
    was_champion: bool  # so this decision says nothing new about it
    lineage: dict[str, str]
    gate: dict[str, str]
    inference: Json = {}  # the settings that it was evaluated with


class RunRecord(BaseModel, frozen=True):
    """A whole run: its versions, the gate's verdict and the report's files."""

    experiment: str
    model_name: str
    heading: RunHeader
    versions: list[VersionRecord]
    verdict: Metrics
    tags: dict[str, str]
    files: dict[str, str]  # the report's, by name
    candidate: ModelVersionRecord
    ended_at: float
    traffic: Metrics = {}
    disliked: list[Trace] = []  # conversations from that traffic

    @property
    def traces(self) -> list[Trace]:
        return [*self.disliked, *(trace for version in self.versions for trace in version.traces)]

    @property
    def metrics(self) -> Metrics:
        points: dict[tuple[str, Axis], dict[int, float]] = {}
        for version in self.versions:
            for name, series in version.run_metrics.items():
                points.setdefault((name, series.axis), {}).update(series.values)
        curves = {name: MetricSeries(axis=axis, values=at) for (name, axis), at in points.items()}
        return curves | self.verdict | self.traffic

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path, _HINT))
        except ValidationError:
            raise unreadable(path, ValueError("it is no run's record"), _HINT) from None

    def save(self, folder: Path) -> Path:
        """Adds a file for this record, unless the run's newest says the same. Gives its path."""
        run = re.sub(r"[^\w.-]", "_", self.heading.name)
        content = digest(self.model_dump(mode="json", exclude={"ended_at"}))
        earlier = record_files(folder)
        newest = [path for path in earlier if label(path).startswith(f"{run}-")][-1:]
        if newest and label(newest[0]) == f"{run}-{content}":
            return newest[0]
        number = 1 + int(earlier[-1].name.partition("-")[0]) if earlier else 1
        self.write(path := folder / f"{number:06}-{run}-{content}.json")
        return path

    def write(self, path: Path) -> None:
        values = self.model_dump(exclude_defaults=True) | {"format_version": FORMAT_VERSION}
        write_text(path, json.dumps(values, separators=(",", ":")) + "\n")


def record_files(folder: Path) -> list[Path]:
    """The records' files, from the oldest on."""
    return sorted(folder.glob("[0-9]" * 6 + "-*.json"))


def read_records(files: Iterable[Path]) -> Iterator[tuple[Path, RunRecord]]:
    """Reads each file. A damaged one is skipped, since it must not keep later nights out."""
    for file in files:
        try:
            record = RunRecord.read(file)
        except InputError as error:
            log.warning("Warning: %s", error)
        else:
            yield file, record


def label(record_file: Path) -> str:
    """The run's name and the record's content id."""
    return record_file.stem.partition("-")[2]
