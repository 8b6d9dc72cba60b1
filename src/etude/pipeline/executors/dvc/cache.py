"""What `etude gc` asks of DVC."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dvc.parsing
from dvc.exceptions import DvcException
from dvc.repo import Repo, lock_repo
from dvc_data.hashfile.gc import gc

from etude.pipeline.executors.dvc.handover import params_for_dvc
from etude.schema.errors import ProcessFailed
from etude.schema.files import size_of
from etude.schema.layout import Project

log = logging.getLogger(__name__)


def up_to_date(project: Project, versions: list[str]) -> list[str]:
    """Accepting the outputs of any other would pass them off as made from today's inputs."""
    with _repo(project, as_last_run=True) as repo:
        return [name for name in versions if not repo.status([_training(project, name)])]


def accept_outputs(project: Project, versions: list[str]) -> None:
    """Or DVC would train them again, to bring back what was freed."""
    with _repo(project, as_last_run=True) as repo:
        for name in versions:
            repo.commit(_training(project, name), force=True)


def free_unused(project: Project, dry_run: bool) -> int:
    """As `dvc gc --all-commits --all-experiments`, which would not see a driven run's versions."""
    used: set[Any] = set()
    with _repo(project, as_last_run=True) as repo:
        cache = Path(repo.cache.local.path)
        if not cache.resolve().is_relative_to(project.root.resolve() / ".dvc"):
            log.warning("Warning: other projects may share %s, so it is left to `dvc gc`.", cache)
            return 0
        used.update(*repo.used_objs(force=True).values())
    with _repo(project, as_last_run=False) as repo, lock_repo(repo):
        scope = {"all_commits": True, "all_experiments": True} if not repo.scm.no_commits else {}
        used.update(*repo.used_objs(force=True, **scope).values())
        store = repo.cache.local
        unused = set(store.all()) - {content.value for content in used}
        size = sum(size_of(Path(store.oid_to_path(content))) for content in unused)
        gc(store, used, dry=dry_run)
    return size


def _training(project: Project, version: str) -> str:
    # Relative, since DVC splits a target at its first @, which a folder's name may hold.
    return f"{os.path.relpath(project.root.resolve() / 'dvc.yaml')}:train@{version}"


@contextmanager
def _repo(project: Project, *, as_last_run: bool) -> Iterator[Any]:
    usual, driven = dvc.parsing.DEFAULT_PARAMS_FILE, params_for_dvc(project).resolve()
    if as_last_run and driven.exists():
        dvc.parsing.DEFAULT_PARAMS_FILE = str(driven)
    try:
        with Repo(str(project.root.resolve())) as repo:
            yield repo
    except DvcException as error:
        raise ProcessFailed(
            f"DVC's cache was not freed: {error} {error.__cause__ or ''}"
        ) from error
    finally:
        dvc.parsing.DEFAULT_PARAMS_FILE = usual
