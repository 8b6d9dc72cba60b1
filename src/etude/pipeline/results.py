"""What a finished version's files say, for the report and for MLflow."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean

from etude.schema import layout
from etude.schema.files import read_json, read_jsonl
from etude.schema.layout import START, Project
from etude.schema.records import Json
from etude.schema.tables import open_parquet
from etude.schema.version import Version


@dataclass(frozen=True)
class VersionResult:
    version: Version
    validation: Json  # empty for a version that was not evaluated
    steps: list[Json]
    train_reward: float | None
    requested: int
    trained: int
    left_out: Counter[str]


def read_result(project: Project, name: str) -> VersionResult:
    rounds = [] if name == START else project.round_folders(name)
    ledgers = [read_json(folder / "samples" / layout.LEDGER_FILE) for folder in rounds]
    metrics = project.evaluation(name) / layout.METRICS_FILE
    rewards = []
    for folder in rounds:
        with open_parquet(folder / "rollouts" / layout.ROLLOUTS_FILE) as file:
            rewards += file.read(["reward"])["reward"].drop_null().to_pylist()
    return VersionResult(
        version=Version.read(project.checkpoint(name)),
        validation=read_json(metrics) if metrics.exists() else {},
        steps=read_jsonl(project.rounds(name) / layout.STEPS_FILE) if rounds else [],
        train_reward=fmean(rewards) if rewards else None,
        requested=sum(ledger["requested"] for ledger in ledgers),
        trained=sum(ledger["trained"] for ledger in ledgers),
        left_out=sum((Counter(ledger["left_out"]) for ledger in ledgers), Counter()),
    )
