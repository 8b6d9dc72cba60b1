"""What a version remembers beside its weights: its own tips, and how often it met each state."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from etude.schema.files import read_json, unreadable, write_json
from etude.schema.version import MEMORY_FILE


@dataclass(frozen=True)
class Tip:
    """Advice that the model wrote after an episode."""

    text: str
    situation: str  # it is shown in those like this one
    score: float  # the reward of the episode that it is about
    rollout_id: str


@dataclass(frozen=True)
class Retrieval:
    """How tips are found. It is kept with them, so that a version always finds the same ones."""

    embedder: str
    revision: str
    min_similarity: float
    tips_shown: int


@dataclass(frozen=True)
class Memory:
    """EMPO²'s tips and visit counts."""

    retrieval: Retrieval
    rounds: int = 0  # that it has taken in
    tips: list[Tip] = field(default_factory=list)  # the oldest first
    visits: dict[str, int] = field(default_factory=dict)  # episodes by state, the stalest first


def read_memory(folder: Path | None) -> Memory | None:
    if folder is None or not (path := folder / MEMORY_FILE).exists():
        return None
    found = read_json(path)
    try:
        tips = [Tip(**tip) for tip in found["tips"]]
        return Memory(Retrieval(**found["retrieval"]), found["rounds"], tips, found["visits"])
    except (KeyError, TypeError) as error:
        raise unreadable(path, error) from None


def write_memory(folder: Path, memory: Memory | None) -> None:
    if memory:
        write_json(folder / MEMORY_FILE, asdict(memory))
