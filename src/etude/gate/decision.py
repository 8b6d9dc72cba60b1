"""What the gate decided about a run, as report/decision.json holds it."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from etude.gate.rule import Comparison
from etude.history.card import Lineage
from etude.schema.files import read_json, write_json
from etude.schema.layout import CHAMPION, DECISION_FILE, ENDPOINT


class Decision(BaseModel, frozen=True):
    key: str  # the same for the same evidence and rules
    outcome: Literal["passed", "refused", "kept"]  # kept: the candidate is the champion already
    reason: str
    candidate: str  # its name in the run
    version_id: str
    champion_id: str | None  # when this was decided
    lineage: Lineage
    validation: dict[str, float]  # the rewards of the run's versions and of the rivals, by name
    try_key: str | None = None  # these three are empty if it was not tried on the test tasks
    try_number: int | None = None
    trials: list[Comparison] = []  # one for each rival

    @classmethod
    def read(cls, report: Path) -> Self:
        return cls.model_validate(read_json(report / DECISION_FILE))

    def write(self, report: Path) -> None:
        write_json(report / DECISION_FILE, self.model_dump())


def title(name: str) -> str:
    return {CHAMPION: "the champion", ENDPOINT: "the baseline endpoint"}.get(name, name)
