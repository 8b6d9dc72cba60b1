"""Finds the rows that `data.path` names: a file, or a Hugging Face dataset."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from etude.config.references import passed
from etude.config.settings import DataSettings
from etude.data.files import kind_of, read_file
from etude.data.rows import Row, to_row
from etude.data.storage import is_url, storage
from etude.data.structs import separate_structs
from etude.schema.errors import Conflict, InputError, NotInstalled, UnknownName, Unloadable, suggest
from etude.schema.text import check_size

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def read_rows(data: DataSettings, root: Path) -> list[Row]:
    assert data.path is not None
    if (given := passed(data.path)) is not None:
        return cast(list[Row], given)
    if is_url(data.path):
        return _read_stored(data.path, data.name)
    local = root / Path(data.path).expanduser()
    if local.is_dir():
        return _read_dataset(str(local), data)
    in_project = (root / Path(data.path).parent).is_dir()
    if _HUB_ID.fullmatch(data.path) and not kind_of(local) and not in_project:
        return _read_dataset(data.path, data)
    if (data.name and kind_of(local) != ".xlsx") or data.split or data.revision:
        raise Conflict(
            f"data.name, data.split and data.revision are for Hugging Face datasets, but "
            f"{data.path} is read as a file. Remove them."
        )
    return _read_file(local, data.name)


def _read_file(path: Path, sheet: str | None) -> list[Row]:
    rows = read_file(path, sheet)
    return separate_structs(rows, "arrow" if kind_of(path) == ".parquet" else "json")


def _read_stored(url: str, sheet: str | None) -> list[Row]:
    with TemporaryDirectory() as folder:
        copy = Path(folder, Path(url).name)
        with storage(url) as (files, path):
            check_size(url, files.size(path))
            copy.write_bytes(files.cat_file(path))
        try:
            rows = _read_file(copy, sheet)
        except InputError as error:
            raise error.reworded(str(error).replace(str(copy), url)) from None
    return [Row(row.place.replace(str(copy), url), row.values) for row in rows]


def _read_dataset(path: str, data: DataSettings) -> list[Row]:
    try:
        import datasets
    except ImportError:
        raise NotInstalled(f"reading {path} needs Etude's `datasets` extra. Install it.") from None
    split = data.split or "train"
    try:
        if (Path(path) / "state.json").is_file() or (Path(path) / "dataset_dict.json").is_file():
            dataset = datasets.load_from_disk(path)
        else:
            dataset = datasets.load_dataset(path, data.name, split=split, revision=data.revision)
    except Exception as error:
        raise Unloadable(
            f"the dataset {path} cannot be loaded: {str(error).strip()} "
            "Check data.path, data.name and data.split."
        ) from error
    if isinstance(dataset, datasets.DatasetDict):
        if split not in dataset:
            raise UnknownName(f"{path} has no split '{split}'. {suggest(split, map(str, dataset))}")
        dataset = dataset[split]
    rows = [to_row(f"{path}, row {number}", record) for number, record in enumerate(dataset, 1)]
    return separate_structs(rows, "arrow")
