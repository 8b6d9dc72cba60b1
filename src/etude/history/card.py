"""A version that passed the gate, with all that it takes to run it after its run is gone."""

from dataclasses import dataclass
from pathlib import Path

from etude.config.components import SamplerSettings
from etude.config.section import Section
from etude.config.settings import DecodingSettings, ModelSettings
from etude.schema import version
from etude.schema.errors import Damaged
from etude.schema.files import read_json
from etude.schema.identity import digest, path_digest

CARD_FILE = "card.json"


class Lineage(Section):
    """Where a version came from: its parent, its data and the project's commit."""

    parent: str | None  # a content id
    data_hash: str
    git_commit: str | None
    git_dirty: bool


class VersionCard(Section):
    """A version's identity, and the settings with which it was evaluated."""

    id: str
    name: str  # in the run that made it
    run: str
    lineage: Lineage
    model: ModelSettings
    sampler: SamplerSettings
    decoding: DecodingSettings  # as it was evaluated
    with_tips: bool = False  # likewise
    content: str


@dataclass(frozen=True)
class StoredVersion:
    """The history's read-only copy of a version: its card, checkpoint and test rollouts."""

    folder: Path
    card: VersionCard

    @staticmethod
    def read(folder: Path) -> "StoredVersion":
        return StoredVersion(folder, VersionCard.model_validate(read_json(folder / CARD_FILE)))

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint"

    @property
    def evidence(self) -> Path:
        """Its test rollouts, as the gate saw them."""
        return self.folder / "test"

    @property
    def label(self) -> str:
        return f"{self.card.id} ({self.card.name} of its run)"

    @property
    def is_whole(self) -> bool:
        return content_of(self.checkpoint) == self.card.content

    def verified(self) -> Path:
        """The checkpoint, if it is still what the gate saw."""
        if not self.is_whole:
            raise Damaged(
                f"{self.checkpoint} has changed since the gate saw it. Restore it from "
                "runs/_history or a backup, or run `etude rollback`."
            )
        return self.checkpoint


def content_of(checkpoint: Path) -> str:
    """A checkpoint's hash, without the optimizer's state, which `etude gc` may free."""
    weights = (version.VERSION_FILE, version.ADAPTER_FOLDER, version.MODEL_FOLDER)
    parts = [checkpoint / name for name in (*weights, version.RESOURCES_FILE, version.MEMORY_FILE)]
    return digest([path_digest(part) if part.exists() else None for part in parts])
