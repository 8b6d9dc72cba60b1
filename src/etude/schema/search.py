"""What an algorithm that asks for its own rollouts is given."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from etude.schema.records import Json, Rollout
from etude.schema.resources import Resource
from etude.schema.transcripts import Transcript


class SearchStore(Protocol):
    def publish(self, resources: Mapping[str, Resource]) -> int:
        """Makes these, over the starting ones, the newest resources. Returns their version."""

    def resources(self, version: int | None = None) -> dict[str, Resource]: ...

    def enqueue(
        self, tasks: Iterable[Json], *, group_size: int = 1, resources: int | None = None
    ) -> list[str]: ...

    def wait(
        self, rollout_ids: Iterable[str], *, timeout: float | None = None
    ) -> list[Rollout]: ...

    def transcripts(self, rollout_ids: Iterable[str]) -> list[Transcript]: ...

    def cancel(self, rollout_ids: Iterable[str]) -> None: ...
