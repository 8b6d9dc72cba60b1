"""Keeps the replies to a search's own questions, and gives them again when it resumes."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from etude.config.secrets import concealed, restored
from etude.engines.model import Answer, Model, Ready
from etude.schema.files import read_json, write_json
from etude.schema.identity import derive_seed, digest
from etude.schema.queries import AssistantMessage, Query, Reply
from etude.schema.records import Json


@dataclass(frozen=True)
class JournaledModel:
    model: Model
    role: str
    folder: Path
    seed: int
    _asked: Counter[str] = field(default_factory=Counter)
    _running: set[Answer] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def weights_id(self) -> str:
        return self.model.weights_id

    def begin(self, query: Query, seed: int, on_progress: Callable[[], object] | None) -> Answer:
        question = digest(self.role, concealed(asdict(query), words=False))
        entry = self.folder / f"{question}-{self._asked[question]}.json"
        self._asked[question] += 1
        if entry.exists():
            saved = restored(read_json(entry)["reply"])
            fields: Json = saved | {"speech": AssistantMessage(**saved["speech"])}
            return Ready(Reply(**fields))
        if query.seed is None:
            seed = derive_seed(self.seed, entry.name)
        self._running.add(answer := self.model.begin(query, seed, on_progress))

        def keep(reply: asyncio.Future[Reply]) -> None:
            self._running.discard(answer)
            if reply.cancelled() or reply.exception():
                return
            said = asdict(reply.result())
            kept = {"model": self.role, "messages": query.messages, "reply": said}
            write_json(entry, concealed(kept, words=False))

        answer.reply.add_done_callback(keep)
        return answer

    def stop(self) -> None:
        """From any thread. A server that closes on open requests logs each as a crash."""
        for answer in self._running.copy():
            answer.reply.get_loop().call_soon_threadsafe(answer.break_off)

    async def close(self) -> None:
        """The gateway closes the model itself."""


def read_journal(folder: Path) -> list[Json]:
    """In the order that they were answered."""
    entries = sorted(folder.glob("[!.]*.json"), key=lambda entry: entry.stat().st_mtime_ns)
    return [
        {
            "model": entry["model"],
            "messages": entry["messages"],
            "response": AssistantMessage(**entry["reply"]["speech"]).message,
            "tokens": entry["reply"]["prompt_tokens"] + entry["reply"]["completion_tokens"],
        }
        for entry in map(read_json, entries)
    ]
