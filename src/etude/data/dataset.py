"""Tasks as the Python API takes them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from etude.config.settings import DataSettings
from etude.data.fields import to_task
from etude.data.rows import Row, to_row
from etude.data.sources import read_rows
from etude.data.structs import origin_of, separate_structs
from etude.schema.errors import Conflict, InvalidValue, NotEnoughData
from etude.schema.records import Json

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


class Dataset:
    """A task file, a Hugging Face dataset's id or folder, a DataFrame, or any dicts.

    The keywords are those of `data` in params.yaml.
    """

    def __init__(
        self,
        source: Source,
        *,
        name: str | None = None,
        split: str | None = None,
        revision: str | None = None,
        fields: Mapping[str, str] | None = None,
    ) -> None:
        self._source, self._fields = source, dict(fields or {})
        self._part = {"name": name, "split": split, "revision": revision}
        if not all(isinstance(part, str | None) for part in self._part.values()):
            raise InvalidValue("name, split and revision must be text.")
        if not isinstance(source, str | os.PathLike) and any(self._part.values()):
            raise Conflict("name, split and revision are for a dataset's id or folder.")

    def preview(self, n: int = 5) -> list[Json]:
        """The first tasks, as the agent will get them."""
        if n < 0:
            raise InvalidValue(f"cannot preview {n} tasks.")
        return [row.values for row in self._rows[:n]]

    def __iter__(self) -> Iterator[Json]:
        return (row.values for row in self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def _rows(self) -> list[Row]:
        return [Row(row.place, to_task(row, self._fields, {}).fields) for row in self._read()]

    def _read(self) -> list[Row]:
        source: Any = self._source
        if isinstance(source, str | os.PathLike):
            data = DataSettings.model_validate({"path": os.fspath(source), **self._part})
            return read_rows(data, Path())
        if hasattr(source, "itertuples"):
            source = source.to_dict("records")
        if isinstance(source, Mapping) or not isinstance(source, Iterable):
            raise InvalidValue(f"tasks must be a path or a list of dicts, not {source!r:.60}.")
        if not (rows := [to_row(f"task {n}", record) for n, record in enumerate(source, 1)]):
            raise NotEnoughData("the list of tasks is empty.")
        return separate_structs(rows, origin_of(self._source))


def rows_of(source: Source) -> list[Row]:
    return (source if isinstance(source, Dataset) else Dataset(source))._rows
