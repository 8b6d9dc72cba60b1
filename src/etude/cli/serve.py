"""`etude serve`: serves a version with OpenAI's API."""

import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from etude.config import environment
from etude.config.plans import EvaluatePlan
from etude.engines.loading import open_model
from etude.engines.model import Model
from etude.gateway.routes import add_serving_routes
from etude.history.folder import History
from etude.history.lookup import check_version, default_version, find_stored
from etude.schema.errors import NotFound
from etude.schema.layout import CHAMPION, Project
from etude.schema.resources import PromptTemplate, read_resources
from etude.schema.version import Version, read_memory
from etude.serving.champion import ChampionFollower, open_stored
from etude.tracking.mirror import follow_alias
from etude.utils.http import address_of, listening, new_app, require_token, serving
from etude.utils.processes import until_stopped, wait

log = logging.getLogger(__name__)


class _Served(NamedTuple):
    id: str
    checkpoint: Path


def run(version: str | None, project: Path, host: str | None, port: int) -> None:
    require_token(host := environment.host(host), environment.token())
    files = Project(project)
    if version != CHAMPION and not (files.plans.is_dir() or History.of(files).events()):
        raise NotFound(f"{project.resolve()} has no run. Train first, or give --project.")
    version = default_version(files) if version is None else version
    if version == CHAMPION:
        _serve_champion(files, host, port)
    else:
        _serve_version(files, version, host, port)


def _serve_champion(project: Project, host: str, port: int) -> None:
    follower = ChampionFollower(project)

    def served() -> _Served | None:
        return _Served(stored.card.id, stored.checkpoint) if (stored := follower.serving) else None

    with (
        until_stopped(),
        listening(host, port) as listener,
        follower.loaded(),
        _answering(CHAMPION, follower.model, served, listener),
    ):
        follower.follow(follow_alias)


def _serve_version(project: Project, version: str, host: str, port: int) -> None:
    """Serves it as it was evaluated, so that it behaves as its score says."""
    if stored := find_stored(project, version):
        served = _Served(stored.card.id, stored.checkpoint)
        opening = open_stored(stored, project.root)
    else:
        plan = EvaluatePlan.read(project.plan("evaluate"))
        checkpoint = check_version(project, version, plan.model)
        served = _Served(Version.read(checkpoint).id, checkpoint)
        memory = read_memory(checkpoint) if plan.with_tips else None
        what = (plan.model, plan.sampler, plan.decoding.decoding)
        opening = open_model(*what, project.root, checkpoint, memory=memory)
    with (
        until_stopped(),
        listening(host, port) as listener,
        opening as model,
        _answering(version, model, lambda: served, listener),
    ):
        wait()


@contextmanager
def _answering(
    name: str, model: Model, served: Callable[[], _Served | None], listener: socket.socket
) -> Iterator[None]:
    def templates() -> dict[str, PromptTemplate]:
        resources = read_resources(now.checkpoint) if (now := served()) else {}
        return {key: each for key, each in resources.items() if isinstance(each, PromptTemplate)}

    app = new_app(lambda: {"version": now.id if (now := served()) else None})
    add_serving_routes(app, model, environment.token(), templates=templates)
    with serving(app, listener, model.close):
        log.info("%s is at %s/v1", name, address_of(listener))
        if names := ", ".join(templates()):
            hint = f"Have your agent take them from {address_of(listener)}/v1/resources."
            log.info("It was scored with its prompt templates (%s). %s", names, hint)
        yield
