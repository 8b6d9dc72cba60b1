"""Keeps a server's model the champion, through promotions and rollbacks."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from etude.engines.loading import open_model
from etude.engines.model import Model
from etude.engines.registry import sampler_of
from etude.evaluation.targets import runnable_model
from etude.gateway.swapping import SwappableModel
from etude.history.backup import merge_backup
from etude.history.card import StoredVersion
from etude.history.folder import History, shipped_id
from etude.history.lookup import champion_of
from etude.schema.errors import EtudeError
from etude.schema.layout import Project
from etude.schema.version import read_memory

log = logging.getLogger(__name__)

_HISTORY_SECONDS = 0.5
_ALIAS_SECONDS = 5
_RETRY_SECONDS = 60


class ChampionFollower:
    """A served model that changes when the champion does."""

    def __init__(self, project: Project) -> None:
        self._project, self._history = project, History.of(project)
        merge_backup(self._history, project.history_backup)
        self._first = self._history.shipped or champion_of(project)
        self.model = SwappableModel()
        self.serving: StoredVersion | None = None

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
                before, wanted = wanted, shipped_id(self._history.events())
                is_due = wanted != before or time.monotonic() >= retry_at
                if is_due and wanted != (self.serving.card.id if self.serving else None):
                    self._load(self._history.shipped)
                    log.info("Now serving %s.", self.serving.label if self.serving else "nothing")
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

    def _load(self, held: StoredVersion | None) -> None:
        if held is None:
            self.serving = None
            self.model.unload()
            return
        opening, sampler = open_stored(held, self._project.root), held.card.sampler
        if sampler_of(sampler).starts_servers:
            # The old servers hold the GPUs that the new ones need.
            self._load(None)
        self.model.load(opening)
        self.serving = held


def open_stored(held: StoredVersion, root: Path) -> AbstractContextManager[Model]:
    """Opens a stored version as the gate scored it."""
    card, model, checkpoint = held.card, runnable_model(held, root), held.verified()
    memory = read_memory(checkpoint) if card.with_tips else None
    return open_model(model, card.sampler, card.decoding.decoding, root, checkpoint, memory=memory)
