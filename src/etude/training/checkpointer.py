"""Training's saved states: a whole checkpoint, and how far the version has come."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from etude.schema.errors import Damaged
from etude.schema.files import atomic, copy, read_json, remove, write_json
from etude.schema.records import Json
from etude.schema.version import MEMORY_FILE, RESOURCES_FILE, VALUE_FOLDER, Version, is_intact, seal

log = logging.getLogger(__name__)

_POSITION_FILE = "position.json"


@dataclass
class TrainingProgress:
    """How far a version's training has come."""

    round: int = 0  # rounds finished
    batch: int = 0  # steps taken in the round after those
    drawn: int = 0  # tasks, in the finished rounds
    steps: list[Json] = field(default_factory=list)  # the metrics of each step so far
    weights: list[str] = field(default_factory=list)  # their id after each finished round


class Checkpointer:
    """Saves training's state as it goes, and resumes from it."""

    def __init__(self, folder: Path, parent_checkpoint: Path, whole_rounds: int) -> None:
        """Resumes from the newest save that is intact, and learned from `whole_rounds` at most."""
        self._folder = folder
        self.parent = Version.read(parent_checkpoint)
        self.checkpoint = self._parent_checkpoint = parent_checkpoint
        self.position = TrainingProgress()
        is_sound = True
        for save in sorted(folder.glob("[0-9]*")):
            # Later ones go too, since a save within a round needs that of the round's start.
            is_sound &= save <= self._place(whole_rounds, 0) and _is_whole(save)
            if not is_sound:
                log.warning("Warning: %s cannot be used, so its steps are taken again.", save)
                remove(save)
        if newest := max(folder.glob("[0-9]*"), default=None):
            self.checkpoint = newest / "checkpoint"
            self.position = TrainingProgress(**read_json(newest / _POSITION_FILE))

    @property
    def step(self) -> int:
        return self.parent.step + len(self.position.steps)

    @property
    def cursor(self) -> int:
        return self.parent.cursor + self.position.drawn

    @property
    def weights(self) -> list[str]:
        """The id of the weights at the start of each round so far."""
        return [self.parent.weights_id, *self.position.weights]

    @property
    def round_start(self) -> Path:
        number = self.position.round
        return self._place(number, 0) / "checkpoint" if number else self._parent_checkpoint

    @property
    def scores_file(self) -> Path:
        return self._folder.with_name("scores.json")

    def end_round(self, write_state: Callable[[Path], None], drawn: int, found: Path) -> None:
        """Saves a round's end, with any new resources or memory in the folder `found`."""
        self.position.round, self.position.batch = self.position.round + 1, 0
        self.position.drawn += drawn
        self.save(write_state, found)

    def save(self, write_state: Callable[[Path], None], found: Path | None = None) -> None:
        """Saves a checkpoint. The last one is removed only once this one is whole."""
        number, batch = self.position.round, self.position.batch
        save = self._place(number, batch)
        with atomic(save, durable=True) as partial:
            write_state(partial / "checkpoint")
            for name in (RESOURCES_FILE, MEMORY_FILE, VALUE_FOLDER):
                target = partial / "checkpoint" / name
                if found and (found / name).exists():
                    copy(found / name, target)
                elif (self.checkpoint / name).exists() and not target.exists():
                    copy(self.checkpoint / name, target)
            version = seal(
                partial / "checkpoint",
                base_model=self.parent.base_model,
                base_revision=self.parent.base_revision,
                parent=self.parent.id,
                step=self.step,
                cursor=self.cursor,
            )
            if not batch:
                self.position.weights.append(version.weights_id)
            write_json(partial / _POSITION_FILE, asdict(self.position))
        self.checkpoint = save / "checkpoint"
        # A sampler may still be serving the start of the round that this save is from.
        for older in set(self._folder.iterdir()) - {save, self._place(number - (not batch), 0)}:
            remove(older)

    def _place(self, rounds: int, batch: int) -> Path:
        return self._folder / f"{rounds:06}-{batch:09}"


def _is_whole(save: Path) -> bool:
    try:
        read_json(save / _POSITION_FILE)
    except Damaged:
        return False
    return is_intact(save / "checkpoint")
