"""`etude traffic`, which counts the log, and `etude traffic erase`."""

import shlex
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from etude.cli.output import print_lines
from etude.config.compose import compose
from etude.config.environment import separate_store
from etude.config.settings import Settings, TrafficSettings
from etude.pipeline.executors.dvc.objects import dvc_objects
from etude.pipeline.lock import project_lock
from etude.production.erasure import DvcObjects, has_copies, sweep, trained_on, with_experiments
from etude.production.freezing import present_cut, shortage
from etude.schema.errors import Conflict, MissingValue, NotFound, Outage, UnknownName
from etude.schema.layout import Project
from etude.schema.text import printable
from etude.schema.traffic import user_hash
from etude.traffic import bucket, erasure
from etude.traffic.counts import Tally, remarks, tallies
from etude.traffic.log import LOG_FILE, TrafficLog
from etude.traffic.stamps import Unwanted
from etude.utils.columns import table

_WIDTH = 100
_LONGEST_NAME = 40
_STORE = Path("runs/store.db")


def run(action: str | None, user: str | None, project: Path) -> None:
    if action and not user:
        raise MissingValue("say whom to erase, as in `etude traffic erase --user NAME`.")
    if user is not None and not action:
        raise Conflict("--user is for `etude traffic erase`.")
    files = Project(project)
    settings = compose(files.root).settings
    if url := settings.traffic.url:
        with TrafficLog(TrafficLog.folder_of(files)) as log:
            bucket.fetch(log, url)
    if user:
        _erase(files, settings, user)
    elif (TrafficLog.folder_of(files) / LOG_FILE).exists():
        _count(files, settings)
    else:
        raise NotFound("there is no traffic yet. `etude serve --record` and `etude import` add it.")


def _count(project: Project, settings: Settings) -> None:
    with TrafficLog(TrafficLog.folder_of(project)) as log:
        found, (corrections, comments) = tallies(log), remarks(log)
    sums = map(
        sum, zip(*(vars(each).values() for each in [Tally(0), *found.values()]), strict=True)
    )
    rows = [_row(day, version, tally) for (day, version), tally in found.items()]
    heading = ("day (UTC)", "version", "calls", "rated", "share", "score")
    text = table([heading, *rows, _row("all", "", Tally(*sums))])
    print_lines([text, "", f"Corrections: {corrections:,}. Comments: {comments:,}."])
    # Last, since it takes the longest.
    print_lines([textwrap.fill(_readiness(project, settings.traffic), _WIDTH)])


def _readiness(project: Project, settings: TrafficSettings) -> str:
    cut, found = present_cut(project, settings)
    lack = shortage(project, settings, cut, found)
    return f"The next night would wait. {lack}" if lack else f"{found} The next night would train."


def _row(day: str, version: str, tally: Tally) -> tuple[str, ...]:
    share = f"{tally.rated / tally.calls:.0%}" if tally.calls else "-"
    score = "-" if tally.score is None else f"{tally.score:.3f}"
    # An imported model's name may be anything.
    name = " ".join(version.split())[:_LONGEST_NAME]
    return day, name, f"{tally.calls:,}", f"{tally.rated:,}", share, score


def _erase(project: Project, settings: Settings, name: str) -> None:
    projects = with_experiments(project)
    with ExitStack() as stack:
        for each in projects:
            stack.enter_context(project_lock(each, "etude traffic erase"))
        caches = {each: dvc_objects(each) for each in projects}
        if not _is_known(name, caches):
            raise UnknownName(
                f"nothing here is from the user {name!r:.100}, so nothing was erased. Give the "
                "name exactly as it was sent in X-Etude-User or `user`."
            )
        with TrafficLog(TrafficLog.folder_of(project)) as log:
            gone, theirs = erasure.erase(log, name), erasure.erased_traffic(log, name)
            swept = [sweep(each, cache, theirs) for each, cache in caches.items()]
            if settings.traffic.url:
                bucket.erase(log, settings.traffic.url, user_hash(name))
            erasure.compact(log)
        ids = {episode_id for done in swept for episode_id in done.episode_ids}
        versions = [line for each in projects for line in trained_on(each, theirs, ids)]
    lines = [f"Erased from the log: calls {gone.calls:,}, feedback {gone.feedback:,}."]
    if files := sum(done.deleted for done in swept):
        lines += [f"Files of runs deleted: {files:,}. `dvc repro` makes the last run again."]
    lines += ["", *_trained(versions), "", *_beyond(project, settings, caches[project])]
    print_lines(map(printable, lines))
    if failures := [failure for done in swept for failure in done.failures]:
        raise Outage(f"{'. '.join(failures)}. Run this again once it can be reached.")


def _is_known(name: str, caches: dict[Project, DvcObjects]) -> bool:
    """Whether anything is theirs. Their calls may have expired, and left copies."""
    if ((folder := TrafficLog.folder_of(next(iter(caches)))) / LOG_FILE).exists():
        with TrafficLog(folder) as log:
            if erasure.knows(log, name):
                return True
    theirs = Unwanted(frozenset([user_hash(name)]))
    return any(trained_on(p, theirs) or has_copies(p, cache, theirs) for p, cache in caches.items())


def _trained(versions: list[str]) -> list[str]:
    if not versions:
        return ["No version in runs/ or history/ was trained on them."]
    return [
        "These versions were trained on them, and their weights may still reflect it:",
        *(f"  {line}" for line in versions),
        "For a version that was not, train from the base model, with no `start`.",
    ]


def _beyond(project: Project, settings: Settings, dvc: DvcObjects) -> Iterator[str]:
    yield "This cannot reach:"
    for remote in dvc.remotes:
        command = f"dvc gc --workspace --cloud --remote {shlex.quote(remote)}"
        yield f"  DVC's remote. After `dvc repro` and `dvc push`, `{command}` deletes the rest."
    if cache := dvc.shared_cache:
        yield f"  DVC's shared cache, {cache}. After `dvc repro`, see `dvc gc --projects`."
    if settings.paths.persist_root:
        yield f"  The runs that were sent to {settings.paths.persist_root}. Delete them there."
    if (project.root / _STORE).exists() or separate_store():
        yield f"  The rollouts in an `etude store`. Stop it, and delete its file, such as {_STORE}."
    yield "  Files that you imported or exported, backups, and other clones. Erase there too."
