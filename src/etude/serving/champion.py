"""Keeps a server's model the champion, through promotions and rollbacks."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from etude.engines.machine import free_devices
from etude.engines.model import Model
from etude.engines.registry import sampler_of
from etude.gateway.swapping import SwappableModel
from etude.history.backup import merge_backup
from etude.history.card import StoredVersion
from etude.history.events import shipped_id
from etude.history.folder import History
from etude.history.lookup import champion_of
from etude.schema.errors import EtudeError
from etude.schema.layout import Project
from etude.serving.versions import ServedVersion

log = logging.getLogger(__name__)

_HISTORY_SECONDS = 0.5
_ALIAS_SECONDS = 5
_RETRY_SECONDS = 60


class ChampionFollower:
    """A served model that changes when the champion does.

    `stand_in` may give a version to serve until there is one.
    """

    def __init__(self, project: Project, stand_in: Callable[[], ServedVersion | None]) -> None:
        self._project, self._history = project, History.of(project)
        merge_backup(self._history, project.history_backup)
        held = self._history.shipped
        self._stand_in = None if held else stand_in()
        self._first = self._stand_in or self._version(held or champion_of(project))
        self.model = SwappableModel()
        self.serving: ServedVersion | None = None

    @contextmanager
    def loaded(self) -> Iterator[None]:
        self._load(self._first)
        try:
            yield
        finally:
            self.model.unload()

    def follow(self, follow_alias: Callable[[Project], object]) -> NoReturn:
        # Apart, so that a slow tracking server cannot hold up a rollback.
        threading.Thread(target=self._watch_elsewhere, args=[follow_alias], daemon=True).start()
        wanted, retry_at = None, 0.0
        while True:
            time.sleep(_HISTORY_SECONDS)
            try:
                otherwise = self._stand_in.id if self._stand_in else None
                before, wanted = wanted, shipped_id(self._history.events()) or otherwise
                is_due = wanted != before or time.monotonic() >= retry_at
                if is_due and wanted != (self.serving.id if self.serving else None):
                    self._load(self._version(held := self._history.shipped))
                    log.info("Now serving %s.", held.label if held else otherwise or "nothing")
            except Exception as error:
                if time.monotonic() >= retry_at:
                    log.warning("Warning: the champion could not be loaded: %s", error)
                retry_at = time.monotonic() + _RETRY_SECONDS

    def _watch_elsewhere(self, follow_alias: Callable[[Project], object]) -> NoReturn:
        # The alias may have been moved by hand, and `dvc pull` may have brought a champion.
        backup, taken = History(self._project.history_backup), None
        while True:
            time.sleep(_ALIAS_SECONDS)
            # A backup that is still arriving is looked at again.
            with suppress(EtudeError, OSError):
                if (events := backup.events()) != taken:
                    merge_backup(self._history, backup.folder)
                    taken = events
            follow_alias(self._project)

    def _version(self, held: StoredVersion | None) -> ServedVersion | None:
        return ServedVersion.stored(held, self._project.root) if held else self._stand_in

    def _load(self, version: ServedVersion | None) -> None:
        if version is None:
            self.serving = None
            self.model.unload()
            return
        if sampler_of(version.sampler).starts_servers:
            # The old servers hold the GPUs that the new ones need.
            self._load(None)
        self.model.load(self._opened(version))
        free_devices()  # or the server would grow by a model with each promotion

    @contextmanager
    def _opened(self, version: ServedVersion) -> Iterator[Model]:
        with version.open(self._project.root) as model:
            # Now, since loading goes on until the last version's replies have ended.
            self.serving = version
            yield model
