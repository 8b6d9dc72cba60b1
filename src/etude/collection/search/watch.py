"""Tells an outage in a search from a candidate that breaks the agent."""

import logging
import time

from etude.collection.collector import too_many_errors
from etude.collection.search.replay import ReplayingStore
from etude.schema.display import printable
from etude.schema.records import Rollout, Status
from etude.store.interface import Store

log = logging.getLogger(__name__)

_REPORT_SECONDS = 30


class OutageDetector:
    """A failure is an outage if a model failed, or if its resources are known to work."""

    def __init__(self, store: Store, queue: str, searched: ReplayingStore, limit: float) -> None:
        self._store, self._queue, self._searched, self._limit = store, queue, searched, limit
        self._cursor, self._report_at = 0, time.monotonic()
        self._scored: list[str] = []
        self._unscored: list[Rollout] = []
        self._failed_by_model: set[str] = set()

    @property
    def _ended(self) -> int:
        return len(self._scored) + len(self._unscored)

    def catch_up(self) -> None:
        before = self._ended
        while (page := self._store.ended(self._queue, self._cursor)).rollouts:
            self._cursor = page.cursor
            ids = [rollout.rollout_id for rollout in page.rollouts if rollout.reward is None]
            self._failed_by_model.update(self._store.failed_by_model(ids, self._queue))
            for rollout in page.rollouts:
                if rollout.reward is not None:
                    self._scored.append(rollout.rollout_id)
                elif rollout.status is not Status.CANCELLED:
                    self._unscored.append(rollout)
        if self._ended > before and self._unscored:
            self._check_for_outage()
        if self._ended > before and time.monotonic() >= self._report_at:
            log.info("The search has had %d rollouts.", self._ended)
            self._report_at = time.monotonic() + _REPORT_SECONDS

    def finish(self) -> None:
        self._check_for_outage()
        if len(self._unscored) > self._limit * self._ended:
            if not self._scored:
                self._fail(self._unscored, self._ended)
            log.warning(
                "Warning: %d of the search's %d rollouts have no reward. The first: %s",
                *(len(self._unscored), self._ended, printable(str(self._unscored[0].error))),
            )

    def _check_for_outage(self) -> None:
        resources = self._searched.resources_of.copy()
        proven = {self._searched.start_id, *map(resources.get, self._scored)}
        failed = [
            rollout
            for rollout in self._unscored
            if resources.get(rollout.rollout_id, "") in proven
            or rollout.rollout_id in self._failed_by_model
        ]
        # One that resumes has rollouts that it has not asked for again yet.
        if len(failed) > self._limit * (count := max(len(resources), self._ended)):
            self._fail(failed, count)

    def _fail(self, failed: list[Rollout], count: int) -> None:
        # So that the next run, once the cause is fixed, tries them again.
        self._store.requeue([rollout.rollout_id for rollout in self._unscored], self._queue)
        raise too_many_errors(failed, count, self._limit)
