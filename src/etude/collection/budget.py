"""A run's limits on time and on auxiliary models' tokens, which its stages share through a file."""

import asyncio
import os
import time
from dataclasses import dataclass
from pathlib import Path

from etude.config.settings import Settings
from etude.engines.model import Model, ModelWrapper, OnProgress, PendingReply
from etude.schema.errors import OutOfBudget, Preempted
from etude.schema.files import read_json, remove, write_json
from etude.schema.layout import Project
from etude.schema.queries import Query, Reply

__fingerprint__ = False  # it can only interrupt a stage, which costs time and no more


def begin_budget(project: Project, run: Settings) -> None:
    limits = {"max_hours": run.max_hours, "max_tokens": run.max_auxiliary_tokens}
    write_json(_file(project), {**limits, "began_at": time.time(), "tokens": 0})


def end_budget(project: Project) -> None:
    remove(_file(project))


def _file(project: Project) -> Path:
    return project.work / "budget.json"


class Budget:
    """A stage's count of the run's time and tokens. Evaluation's never `stops`."""

    def __init__(self, project: Project, *, stops: bool = True) -> None:
        self._path, self._stops = _file(project), stops
        self._state = read_json(self._path) if self._path.exists() else {}
        self.tokens: int = self._state.get("tokens", 0)
        self.began_at: float = self._state.get("began_at", 0.0)

    def metered(self, models: dict[str, Model]) -> dict[str, Model]:
        return {name: _Metered(model, self) for name, model in models.items()}

    def save(self) -> None:
        if self._state.get("max_tokens") and self.tokens != self._state["tokens"]:
            self._state["tokens"] = self.tokens
            write_json(self._path, self._state)

    def check(self) -> None:
        self.save()
        if (notice := os.environ.get("ETUDE_STOP_FILE")) and Path(notice).exists():
            raise Preempted("stopped on request. The same command continues from here.")
        if not self._stops:
            return
        hours, tokens = self._state.get("max_hours"), self._state.get("max_tokens")
        if hours and time.time() - self._state["began_at"] >= hours * 3600:
            raise OutOfBudget(f"max_hours ({hours:g}) is used up.")
        if tokens and self.tokens >= tokens:
            raise OutOfBudget(f"max_auxiliary_tokens ({tokens}) is used up, at {self.tokens}.")


@dataclass(frozen=True)
class _Metered(ModelWrapper):
    budget: Budget

    def begin(self, query: Query, seed: int, on_progress: OnProgress) -> PendingReply:
        answer = self.model.begin(query, seed, on_progress)
        answer.reply.add_done_callback(self._count)
        return answer

    def _count(self, reply: asyncio.Future[Reply]) -> None:
        if not reply.cancelled() and not reply.exception():
            self.budget.tokens += reply.result().prompt_tokens + reply.result().completion_tokens
