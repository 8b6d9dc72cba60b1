"""The records' Parquet files."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from etude.schema.errors import Damaged
from etude.schema.files import FORMAT_VERSION, atomic, check_format, unreadable
from etude.schema.layout import CALLS_FILE, ROLLOUTS_FILE, SPANS_FILE
from etude.schema.records import Call, Rollout, Sample, Span, Status, Task
from etude.schema.transcripts import Transcript

if TYPE_CHECKING:
    from pandas import DataFrame

Record = TypeVar("Record")

_ROWS_PER_GROUP = 2048
_VERSION_KEY = b"etude.format_version"

# Free-form values are JSON text: Arrow structs would unify different shapes and add null fields.
_JSON = "json"
_STATUS = "status"
_TEXT, _INT, _FLOAT = pa.string(), pa.int64(), pa.float64()
_INTS, _FLOATS = pa.list_(pa.int32()), pa.list_(pa.float64())
_FLOATS_IF_USED = pa.list_(pa.float64())  # null where the record's list is empty


@dataclass(frozen=True)
class Table(Generic[Record]):
    """A record's Parquet columns, and how its files are read and written."""

    record: type[Record]
    columns: dict[str, Any]

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(
            {name: _TEXT if isinstance(kind, str) else kind for name, kind in self.columns.items()},
            metadata={_VERSION_KEY: str(FORMAT_VERSION)},
        )

    def write(self, path: Path, records: Iterable[Record]) -> None:
        remaining = iter(records)
        with (
            atomic(path) as partial,
            pq.ParquetWriter(partial, self.schema, write_page_checksum=True) as writer,
        ):
            while batch := list(islice(remaining, _ROWS_PER_GROUP)):
                columns = {
                    name: [_encode(kind, getattr(record, name)) for record in batch]
                    for name, kind in self.columns.items()
                }
                writer.write_table(pa.table(columns, schema=self.schema))

    def read(self, path: Path) -> Iterator[Record]:
        with open_parquet(path) as file:
            for batch in file.iter_batches(_ROWS_PER_GROUP):
                for row in batch.to_pylist():
                    yield self.record(
                        **{name: _decode(kind, row[name]) for name, kind in self.columns.items()}
                    )

    def to_pandas(self, paths: Iterable[Path]) -> "DataFrame":
        tables = [self.schema.empty_table(), *map(read_columns, paths)]
        frame: DataFrame = pa.concat_tables(tables).to_pandas()
        return frame


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            metadata = file.schema_arrow.metadata or {}
            check_format(path, int(metadata.get(_VERSION_KEY, FORMAT_VERSION)))
            yield file
    except (OSError, pa.ArrowException) as error:
        raise unreadable(path, error) from error


def read_columns(path: Path, *columns: str) -> pa.Table:
    """The file's named columns, or all of them."""
    with open_parquet(path) as file:
        return file.read(columns or None)


def are_whole(folder: Path) -> bool:
    """Whether no Parquet file in it is cut short, or has a page that fails its checksum."""
    try:
        for path in folder.rglob("*.parquet"):
            with open_parquet(path) as file:
                for _ in file.iter_batches(_ROWS_PER_GROUP):
                    pass
    except Damaged:
        return False
    return True


def _encode(kind: object, value: object) -> object:
    if kind is _FLOATS_IF_USED:
        return value or None
    return json.dumps(value) if kind is _JSON and value is not None else value


def _decode(kind: object, value: Any) -> object:
    if kind is _STATUS:
        return Status(value)
    if kind is _FLOATS_IF_USED:
        return value or []
    return json.loads(value) if kind is _JSON and value is not None else value


TASKS = Table(Task, {"task_id": _TEXT, "fields": _JSON})

ROLLOUTS = Table(
    Rollout,
    {
        "rollout_id": _TEXT,
        "task_id": _TEXT,
        "group_id": _TEXT,
        "version": _TEXT,
        "split": _TEXT,
        "round": _INT,
        "seed": _INT,
        "status": _STATUS,
        "reward": _FLOAT,
        "attempts": _INT,
        "error": _TEXT,
        "task": _JSON,
        "metrics": _JSON,
        "started_at": _FLOAT,
        "ended_at": _FLOAT,
    },
)

CALLS = Table(
    Call,
    {
        "rollout_id": _TEXT,
        "attempt": _INT,
        "index": _INT,
        "agent": _TEXT,
        "model": _TEXT,
        "weights_id": _TEXT,
        "trainable": pa.bool_(),
        "messages": _JSON,
        "tools": _JSON,
        "response": _JSON,
        "prompt_ids": _INTS,
        "completion_ids": _INTS,
        "logprobs": _FLOATS,
        "temperature": _FLOAT,
        "sampling": _JSON,
        "finish_reason": _TEXT,
        "step_reward": _FLOAT,
        "state_key": _TEXT,
        "auxiliary": pa.bool_(),
        "prompt_tokens": _INT,
        "completion_tokens": _INT,
        "tips": _JSON,
        "prompt_ids_without_tips": _INTS,
        "started_at": _FLOAT,
        "ended_at": _FLOAT,
    },
)

SPANS = Table(
    Span,
    {
        "rollout_id": _TEXT,
        "attempt": _INT,
        "index": _INT,
        "span_id": _TEXT,
        "parent_id": _TEXT,
        "kind": _TEXT,
        "name": _TEXT,
        "attributes": _JSON,
        "started_at": _FLOAT,
        "ended_at": _FLOAT,
    },
)

SAMPLES = Table(
    Sample,
    {
        "sample_id": _TEXT,
        "rollout_id": _TEXT,
        "group_id": _TEXT,
        "input_ids": _INTS,
        "loss_mask": pa.list_(pa.bool_()),
        "loss_weight": _FLOATS,
        "call_index": _INTS,
        "temperature": _FLOATS,
        "top_p": _FLOATS,
        "logprobs": _FLOATS_IF_USED,
        "advantages": _FLOATS_IF_USED,
        "rewards": _FLOATS_IF_USED,
        "pair_id": _TEXT,
        "is_chosen": pa.bool_(),
        "off_policy": pa.bool_(),
    },
)


def read_transcripts(folder: Path, only: Collection[str] | None = None) -> list[Transcript]:
    found = {
        rollout.rollout_id: Transcript(rollout, [], [])
        for rollout in ROLLOUTS.read(folder / ROLLOUTS_FILE)
        if only is None or rollout.rollout_id in only
    }
    for call in CALLS.read(folder / CALLS_FILE):
        if call.rollout_id in found:
            found[call.rollout_id].calls.append(call)
    for span in SPANS.read(folder / SPANS_FILE):
        if span.rollout_id in found:
            found[span.rollout_id].spans.append(span)
    return list(found.values())
