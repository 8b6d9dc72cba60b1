"""A folder of databases in Spider's layout: FOLDER/<db_id>/<db_id>.sqlite."""

from pathlib import Path

from etude.schema.errors import Insecure, InvalidValue, Mismatch, NotFound, suggest


class Databases:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        if not self._names():
            problem = "holds no database" if self._folder.is_dir() else "is no folder"
            raise NotFound(
                f"task.options.databases is {self._folder}, which {problem}. Name the folder "
                "that holds <db_id>/<db_id>.sqlite, as in "
                "`task: {preset: sql, options: {databases: spider/database}}`."
            )

    def find(self, db_id: str) -> Path:
        if "/" in db_id or not db_id.isprintable() or db_id in ("", ".", ".."):
            raise InvalidValue(f"the db_id {db_id!r:.60} is no plain name. Give its folder's name.")
        path = self._file(db_id).resolve()
        if not path.is_relative_to(self._folder):
            raise Insecure(f"the database '{db_id}' links out of {self._folder}. Copy it there.")
        if not path.is_file():
            raise NotFound(f"{path} does not exist. {suggest(db_id, self._names())}")
        # An immutable database is read without its log, and would give old rows.
        if (log := Path(f"{path}-wal")).exists() and log.stat().st_size:
            raise Mismatch(
                f"{log} holds changes that are not in the database yet. Run "
                "`PRAGMA wal_checkpoint(TRUNCATE)` on it."
            )
        return path

    def _file(self, db_id: str) -> Path:
        return self._folder / db_id / f"{db_id}.sqlite"

    def _names(self) -> list[str]:
        return [path.name for path in self._folder.glob("*") if self._file(path.name).is_file()]
