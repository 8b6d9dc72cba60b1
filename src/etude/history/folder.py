"""The project's history/ folder. It is no output of DVC's, so no rerun or checkout rewinds it.

Its events say what the gate and its user did, in order. The champion and tries follow from them.
"""

import secrets
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock

from etude.config.environment import home
from etude.history.card import CARD_FILE, StoredVersion, VersionCard
from etude.history.events import (
    GateEvent,
    Kind,
    champion_id,
    live_canary,
    promotable,
    promotions,
    shipped_id,
)
from etude.schema.errors import Damaged
from etude.schema.files import atomic, copy, read_json, write_json
from etude.schema.identity import digest
from etude.schema.layout import Project
from etude.schema.records import Json

EVENTS_FILE = "events.json"
REWARDS_FILE = "rewards.json"

_NAME = "history"
_RESTORE = "Restore it from runs/_history or a backup."


class History:
    """The record of a project's tries, decisions and champions, with the versions that passed."""

    def __init__(self, folder: Path, experiments: Path | None = None) -> None:
        """`experiments` holds the folder of this history's experiment, and those of others."""
        self.folder, self._experiments = folder, experiments
        self.versions = folder / "versions"
        self.evaluations = folder / "evaluations"  # a cache
        self.records = folder / "records"  # of each run, for the trackers
        # One for each folder, so that code which holds it may open the history again.
        self._lock = FileLock(folder.absolute() / "lock", is_singleton=True)

    @staticmethod
    def of(project: Project) -> "History":
        if project.results:
            return History(project.results / _NAME, project.results.resolve().parent)
        return History(home(project.root) / _NAME)

    @property
    def siblings(self) -> list["History"]:
        """The other experiments' histories. Each has its own champion, but all share tries."""
        found = self._experiments.glob(f"*/{_NAME}/{EVENTS_FILE}") if self._experiments else ()
        own = self.folder.resolve()
        return [History(file.parent) for file in sorted(found) if file.parent.resolve() != own]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the history, which commands, a run and experiments side by side all share."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            yield

    def read(self, name: str) -> Json:
        """One of the folder's JSON files, or nothing if it is not there yet."""
        return read_json(path, _RESTORE) if (path := self.folder / name).exists() else {}

    def update(self, name: str, **values: Any) -> None:
        with self.locked():
            write_json(self.folder / name, self.read(name) | values, durable=True)

    def events(self) -> list[GateEvent]:
        try:
            return [GateEvent(**event) for event in self.read(EVENTS_FILE).get("events", [])]
        except TypeError as error:
            raise Damaged(f"{self.folder / EVENTS_FILE} is damaged ({error}).") from None

    def add(self, kind: Kind, version: str, key: str = "", /, **detail: Any) -> GateEvent:
        return self.append(GateEvent(kind, time.time(), version, key, detail))

    def append(self, event: GateEvent) -> GateEvent:
        with self.locked():
            self.update(EVENTS_FILE, events=[*map(asdict, self.events()), asdict(event)])
        return event

    @property
    def champion(self) -> StoredVersion | None:
        return self.stored(found) if (found := champion_id(self.events())) else None

    @property
    def shipped(self) -> StoredVersion | None:
        return self.stored(found) if (found := shipped_id(self.events())) else None

    def protected(self) -> set[str]:
        """The ids to keep: the champion, the one before, the canary, and any that waits."""
        events = self.events()
        standing = promotions(events)
        waiting = [event for event in (promotable(events), live_canary(events)) if event]
        ids = {event.version for event in [*standing[-2:], *waiting]}
        origins = [standing[0].detail["origin"]] if len(standing) == 1 else []
        origins += [event.detail["origin"] for event in waiting]
        # A clone was given only the newest, so after a rollback it may lack the one before.
        needed = set(filter(None, [shipped_id(events)]))
        return needed | set(filter(self.has_version, filter(None, [*ids, *origins])))

    def has_version(self, version_id: str) -> bool:
        return (self.versions / version_id / CARD_FILE).exists()

    def stored(self, version_id: str) -> StoredVersion:
        if not self.has_version(version_id):
            raise Damaged(f"{self.versions / version_id} is missing. {_RESTORE}")
        return StoredVersion.read(self.versions / version_id)

    def store(self, card: VersionCard, checkpoint: Path, evidence: Path | None) -> None:
        """Copies a version in. A copy that is already here is never written again."""
        with self.locked():
            if self.has_version(card.id):
                return
            with atomic(self.versions / card.id, durable=True) as partial:
                stored = StoredVersion(partial, card)
                copy(checkpoint, stored.checkpoint)
                if evidence:
                    copy(evidence, stored.evidence)
                write_json(partial / CARD_FILE, card.model_dump())
                for file in filter(Path.is_file, partial.rglob("*")):
                    file.chmod(0o444)

    def tries_by_task(self) -> Counter[str]:
        uses = Counter(event.detail["test_set"] for event in self.events() if event.kind == "tried")
        tries: Counter[str] = Counter()
        for test_set, count in uses.items():
            tries.update(dict.fromkeys(self.test_set(test_set), count))
        return tries

    def test_set(self, name: str) -> list[str]:
        return list(read_json(self.folder / f"test_sets/{name}.json", _RESTORE)["tasks"])

    def tries_with_siblings(self) -> Counter[str]:
        return sum(map(History.tries_by_task, self.siblings), self.tries_by_task())

    def next_try(self, tasks: Collection[str]) -> int:
        tries = self.tries_with_siblings()
        return 1 + max(tries[task] for task in tasks)

    def count_try(self, key: str, version_id: str, tasks: Collection[str], *, anew: bool) -> int:
        """This try's number: one more than any of its tasks has had.

        The same key is the same try, unless it was decided and is now evaluated `anew`.
        """
        shared = FileLock(self._experiments / ".tries.lock") if self._experiments else nullcontext()
        with self.locked(), shared:
            number, is_decided = None, False
            for event in self.events():
                if event.kind == "tried" and event.key == key:
                    number, is_decided = int(event.detail["number"]), False
                elif event.detail.get("try_key") == key:
                    is_decided = True
            if number is None or (anew and is_decided):
                number, test_set = self.next_try(tasks), digest(sorted(tasks))
                self.update(f"test_sets/{test_set}.json", tasks=sorted(tasks))
                self.add("tried", version_id, key, number=number, test_set=test_set)
            return number

    def widen_rewards(self, earned: Collection[float]) -> list[float]:
        """Notes rewards, and gives the lowest and the highest that a success has ever earned."""
        with self.locked():
            known = self.read(REWARDS_FILE).get("range", [])
            seen = [*known, *earned]
            if (ends := [min(seen), max(seen)] if seen else []) != known:
                self.update(REWARDS_FILE, range=ends)
            return ends

    @property
    def local(self) -> Json:
        """What this copy of the project has done about the events; it is in no backup."""
        return self.read("local.json")

    @property
    def is_deployed(self) -> bool:
        """Whether `on_promote` has had its turn with what is shipped now."""
        return self.local.get("deployed") == shipped_id(self.events())

    def note(self, **values: Any) -> None:
        self.update("local.json", **values)

    def invalidate_track(self) -> None:
        """Has the next `dvc repro` run `track`, whose plan holds this token."""
        self.note(track=secrets.token_hex(8))
