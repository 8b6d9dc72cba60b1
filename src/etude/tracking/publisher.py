"""Brings MLflow up to date with the history: the records that it lacks, and then the alias."""

from functools import cached_property
from pathlib import Path

from etude.schema.layout import Project
from etude.schema.version import VERSION_FILE, Version
from etude.tracking.alias import settle
from etude.tracking.connection import connect
from etude.tracking.destination import Destination
from etude.tracking.record import Heading, RunRecord, VersionRecord, read_records, record_files
from etude.tracking.registry import Registry
from etude.tracking.tracker import Tracker

_SYNCED_FILE = "synced.json"


class Publisher:
    def __init__(self, project: Project, destination: Destination) -> None:
        self._project, self._destination, self._history = project, destination, destination.history
        self._client = connect(destination.uri)
        self.tracker = self._tracker(destination.settings.experiment)

    @cached_property
    def _registry(self) -> Registry:
        return Registry(self._client, self._destination.model_name)

    def show(self, run: Heading, version: VersionRecord) -> None:
        self.tracker.show(run, version, self._checkpoint)

    def catch_up(self) -> None:
        """What is known to be in this very store costs no request."""
        known = self._history.read(_SYNCED_FILE)
        done = set(known["records"]) if known.get("store") == self.tracker.identity else set()
        files = [file for file in record_files(self._history.records) if file.stem not in done]
        try:
            for file, record in read_records(files):
                if not self._is_deleted(record.experiment):
                    self._write_once(file.stem, record)
                done.add(file.stem)
        finally:
            self._history.update(_SYNCED_FILE, store=self.tracker.identity, records=sorted(done))
        self.settle_alias()

    def settle_alias(self) -> None:
        settle(self._history, self._registry, self._number_of)

    def _write_once(self, name: str, record: RunRecord) -> None:
        if not (tracker := self._tracker(record.experiment)).find(name):
            run_id, children = tracker.write(record, self._checkpoint)
            registry = Registry(self._client, self._destination.in_registry(record.model_name))
            registry.register(record.candidate, children[record.candidate.name])
            tracker.mark(run_id, name)

    def _number_of(self, version_id: str) -> str | None:
        """Registers it again if it was deleted, or if the model has a new name."""
        if number := self._registry.number_of(version_id):
            return number
        for _, record in read_records(reversed(record_files(self._history.records))):
            if (
                candidate := record.candidate
            ).version_id == version_id and not candidate.was_champion:
                is_gone = self._is_deleted(record.experiment)
                tracker = self.tracker if is_gone else self._tracker(record.experiment)
                children = tracker.write(record, self._checkpoint)[1]
                return self._registry.register(candidate, children[candidate.name])
        return None

    def _tracker(self, experiment: str) -> Tracker:
        return Tracker(self._client, experiment, self._destination.artifacts)

    def _is_deleted(self, experiment: str) -> bool:
        found = self._client.get_experiment_by_name(experiment)
        return bool(found and found.lifecycle_stage != "active")

    def _checkpoint(self, name: str, version_id: str) -> Path | None:
        own = self._project.checkpoint(name)
        if (own / VERSION_FILE).exists() and Version.read(own).id == version_id:
            return own
        return (
            self._history.held(version_id).checkpoint if self._history.holds(version_id) else None
        )
