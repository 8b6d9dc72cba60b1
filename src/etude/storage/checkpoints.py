"""Checkpoints on object storage. version.json goes last, so one that has it is whole."""

from pathlib import Path

from etude.data.storage import storage
from etude.schema.errors import Damaged, NotFound
from etude.schema.files import atomic
from etude.schema.version import VERSION_FILE, Version, is_intact


def upload(checkpoint: Path, folder: str) -> str:
    """Sends a checkpoint into `folder`, under its id, which no other has. Gives its URL."""
    url = f"{folder.rstrip('/')}/{Version.read(checkpoint).id}"
    with storage(url) as (files, path):
        sent = files.find(path, detail=True)
        local = sorted(filter(Path.is_file, checkpoint.rglob("*")))
        for file in sorted(local, key=(checkpoint / VERSION_FILE).__eq__):
            name = f"{path}/{file.relative_to(checkpoint).as_posix()}"
            # By size too, since a folder, unlike a bucket, can hold half a file.
            if sent.get(name, {}).get("size") != file.stat().st_size:
                files.put_file(str(file), name)
    return url


def download(url: str, checkpoint: Path) -> Path:
    """Fetches a checkpoint, unless `checkpoint` is that version already."""
    with storage(url) as (files, path):
        if not files.exists(f"{path}/{VERSION_FILE}"):
            why = "it is no checkpoint, or its upload did not finish"
            raise NotFound(f"{url} has no {VERSION_FILE}: {why}.")
        identity = files.cat_file(f"{path}/{VERSION_FILE}")
        if checkpoint.exists() and (checkpoint / VERSION_FILE).read_bytes() == identity:
            return checkpoint
        with atomic(checkpoint) as partial:
            for name in files.find(path):
                # An object's name may hold anything, and some tools write one for each folder.
                parts = name.removeprefix(path).split("/")[1:]
                if parts and not {"", ".", ".."} & {*parts}:
                    (target := partial.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
                    files.get_file(name, str(target))
            if not is_intact(partial):
                raise Damaged(f"{url} is damaged: its weights are not those that it names.")
    return checkpoint
