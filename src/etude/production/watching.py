"""A server's watch over the canary, and what follows any change that no run has made."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from filelock import FileLock, Timeout

from etude.gate import canary
from etude.gate.notifications import announce, deploy, gate_settings
from etude.history.canary import CanaryRecord
from etude.history.events import live_canary
from etude.history.folder import History
from etude.report.page import write_page
from etude.schema.errors import InputError
from etude.schema.layout import Project
from etude.serving.champion import ChampionFollower
from etude.tracking import mirror
from etude.traffic.syncing import BucketSync

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
_REST = 20  # times as long as a look took, so that watching takes little from serving
_FETCH_SECONDS = 30
_PAGE_SECONDS = 600
_MOST_FAILURES = 20  # in a row. It needs no second user, as the tests do


def publish(project: Project) -> None:
    """Brings the report, the trackers, the webhook and the deployment in line with the history."""
    history, gate = History.of(project), gate_settings(project, is_quiet=True)
    count = len(history.events())
    _rewrite_page(project)
    mirror.sync(project)
    announce(project, gate)
    try:
        deploy(project, gate)
    finally:
        history.note(published=count)


def _rewrite_page(project: Project) -> None:
    # A later run may have replaced the files that the page is made from.
    with suppress(InputError):
        write_page(project)


class CanaryWatch:
    """Shares what one server sees of the canary, has it judged, and publishes the decisions."""

    def __init__(
        self, project: Project, follower: ChampionFollower, bucket: BucketSync | None = None
    ) -> None:
        self._project, self._history = project, History.of(project)
        self._follower, self._bucket = follower, bucket
        self._fetch_at, self._page_at = 0.0, time.monotonic() + _PAGE_SECONDS

    def start(self) -> None:
        # Apart, so that a slow webhook or command cannot hold up a rollback.
        for chore in (self.look, self.publish):
            threading.Thread(target=_repeat, args=[chore], daemon=True).start()

    def look(self) -> None:
        try:
            self._look()
        except Exception:
            self._follower.is_unwatched = True
            raise
        self._follower.is_unwatched = False

    def _look(self) -> None:
        history, router = self._history, self._follower.router
        signs = router.take_signs()
        if live := live_canary(history.events()):
            CanaryRecord(history, live.key).add_signs(signs)
            if why := self._follower.unfit.get(live.key):
                canary.end(history, live, "canary_withdrawn", f"it could not be loaded: {why}")
            is_served = router.lineup.canary and router.lineup.canary.key == live.key
            if is_served and router.failures_in_a_row >= _MOST_FAILURES:
                why = f"it failed {_MOST_FAILURES} requests in a row"
                canary.end(history, live, "canary_rolled_back", why)
            if self._bucket and time.monotonic() >= self._fetch_at:
                self._fetch_at = time.monotonic() + _FETCH_SECONDS
                self._bucket.fetch()
        canary.review(self._project)

    def publish(self) -> None:
        """Whichever server comes first does it, so a decision outlives the one that made it."""
        history = self._history
        if not (events := history.events()):
            return
        with suppress(Timeout), FileLock(history.folder / "publishing.lock", timeout=0):
            news = events[history.local.get("published", 0) :]
            if decisions := [event for event in news if "evidence" in event.detail]:
                log.info("%s", decisions[-1].detail["reason"])
                publish(self._project)
            elif live_canary(events) and time.monotonic() >= self._page_at:
                self._page_at = time.monotonic() + _PAGE_SECONDS
                _rewrite_page(self._project)


def _repeat(chore: Callable[[], None]) -> NoReturn:
    problem = None
    while True:
        began = time.thread_time()
        try:
            chore()
            problem = None
        except Exception as error:
            if problem != (problem := str(error)):
                log.warning("Warning: watching the canary failed: %s", problem)
        time.sleep(max(_LOOK_SECONDS, min(_REST * (time.thread_time() - began), 60)))
