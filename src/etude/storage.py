"""A run on object storage: checkpoints at `paths.root`, logs and results at `paths.persist_root`.

A checkpoint's version.json goes last, so one that has it is whole.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

from etude.config.plans import ReportPlan, TrackPlan
from etude.config.secrets import concealed
from etude.data.storage import is_url, storage
from etude.schema.errors import Damaged, EtudeError, NotFound
from etude.schema.files import atomic, read_json
from etude.schema.layout import METRICS_FILE, START, Project
from etude.schema.version import VERSION_FILE, Version, is_intact

log = logging.getLogger(__name__)
_LIMIT_BYTES = 2**24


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


def store_checkpoints(project: Project) -> None:
    if root := TrackPlan.read(project.plan("track")).paths.root:
        for name in _versions(project):
            url = upload(project.checkpoint(name), f"{root.rstrip('/')}/checkpoints")
            log.info("%s is at %s.", name, url)


def persist(project: Project, *, is_finished: bool) -> str | None:
    """Sends a run, and gives its folder there. An unfinished one sends only logs and settings."""
    plan = TrackPlan.read(project.plan("track"))
    if not (root := plan.paths.persist_root):
        return None
    root = root if is_url(root) else str(project.root.resolve() / Path(root).expanduser())
    url = f"{root.rstrip('/')}/{plan.run_name}"
    if is_finished:
        best = read_json(project.report / METRICS_FILE)["best"]
        upload(project.checkpoint(best), f"{url}/checkpoints")
    with storage(url) as (files, path):
        for source, name in _sent(project, is_finished):
            for file in filter(Path.is_file, [source, *sorted(source.rglob("*"))]):
                files.put_file(str(file), f"{path}/{Path(name, file.relative_to(source))}")
    log.info("The run's logs%s are at %s.", " and results" * is_finished, url)
    return url


def _sent(project: Project, is_finished: bool) -> Iterator[tuple[Path, str]]:
    yield project.logs, "logs"
    yield project.root / "params.yaml", "params.yaml"
    if is_finished:
        yield from ((project.evaluation(name), f"eval/{name}") for name in _versions(project))
        yield project.test(START).parent, "test"
        yield project.report, "report"


def _versions(project: Project) -> list[str]:
    return [START, *ReportPlan.read(project.plan("report")).parents]


class _LogFile(RotatingFileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return concealed(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk the line is lost here, and still reaches the terminal."""


@contextmanager
def logged(project: Project, stage: str) -> Iterator[None]:
    """Keeps what a stage says in a file. A failure is the run's end too, so it sends the log."""
    project.logs.mkdir(parents=True, exist_ok=True)
    file = _LogFile(project.logs / "stages.log", "a", _LIMIT_BYTES, 1, "utf-8")
    file.setFormatter(logging.Formatter(f"%(asctime)s {stage}: %(message)s"))
    logging.getLogger("etude").addHandler(file)
    try:
        yield
    except Exception as error:
        file.handle(logging.makeLogRecord({"msg": f"{type(error).__name__}: {error}"}))
        # After a bad edit, the plan is another run's.
        if stage not in ("plan", "track"):
            with suppress(EtudeError, OSError):
                persist(project, is_finished=False)
        raise
    finally:
        logging.getLogger("etude").removeHandler(file)
        with suppress(OSError):
            file.close()
