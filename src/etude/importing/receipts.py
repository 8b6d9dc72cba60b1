"""The ids that imported calls had elsewhere, so that feedback finds them in a later command."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from etude.importing.entries import Reason, Skip
from etude.schema.errors import explain_full_disk
from etude.schema.identity import digest
from etude.schema.messages import Message
from etude.traffic.log import TrafficLog

# `id` and `content` are hashes. A receipt may name a person, so a row goes with its call.
_TABLE = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS imported_ids (
    id TEXT NOT NULL,
    receipt TEXT NOT NULL,
    content TEXT NOT NULL,
    is_trace INTEGER NOT NULL,
    PRIMARY KEY (id, receipt)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS imported_ids_by_receipt ON imported_ids (receipt);
CREATE TRIGGER IF NOT EXISTS forget_imported_ids AFTER DELETE ON calls
BEGIN DELETE FROM imported_ids WHERE receipt = old.receipt; END;
COMMIT;"""
_NAMED = """
    SELECT receipt, is_trace, session FROM imported_ids JOIN calls USING (receipt)
    WHERE id = ? AND choice = 0 ORDER BY at DESC, number DESC"""


class Names(NamedTuple):
    """A call's ids, and the hash of its last message and reply, since two may have one id."""

    ids: tuple[str, ...]
    trace: str | None
    content: str


class Target(NamedTuple):
    """What feedback is about."""

    receipt: str | None = None
    session: str | None = None


class Receipts:
    def __init__(self, log: TrafficLog) -> None:
        self._log = log
        with explain_full_disk():
            log.db.executescript(_TABLE)

    def receipt(self, names: Names, unsaved: dict[str, Names]) -> str:
        """The call's own id, unless another has that, as where each file counts its rows from 1."""
        own = names.ids[0]
        query = "SELECT receipt, content FROM imported_ids WHERE id = ?"
        saved: dict[str, str] = dict(self._log.db.execute(query, (digest(own),)))
        if same := [receipt for receipt, content in saved.items() if content == names.content]:
            return same[0]
        holder = unsaved[own].content if own in unsaved else saved.get(own)
        return own if holder in (None, names.content) else f"{own}-{names.content}"

    def save(self, calls: dict[str, Names]) -> None:
        rows = (
            (digest(name), receipt, names.content, name not in names.ids)
            for receipt, names in calls.items()
            for name in filter(None, (*names.ids, names.trace))
        )
        with self._log.writing(is_durable=False) as db:
            db.executemany("INSERT OR IGNORE INTO imported_ids VALUES (?, ?, ?, ?)", rows)

    def find(self, ids: Iterable[str], session: str | None) -> Target:
        """What the first known id names. The session counts only where there is no id."""
        for name in (ids := list(ids)):
            found = self._log.db.execute(_NAMED, (digest(name),)).fetchall()
            if found[1:] and not all(is_trace for _, is_trace, _ in found):
                raise Skip(Reason.AMBIGUOUS_ID, name[:80])
            # A trace that is no part of a longer session is one episode.
            if found[1:] and found[0][2] == name:
                return Target(session=name)
            if found or self._log.has(name):
                return Target(found[0][0] if found else name)
        # That it is known also keeps out what was said in an erased user's session.
        for name in ids or filter(None, [session]):
            if self._log.db.execute("SELECT 1 FROM calls WHERE session = ?", (name,)).fetchone():
                return Target(session=name)
        raise Skip(Reason.UNKNOWN_ID, (ids[0] if ids else session or "it names none")[:80])

    def conversation(self, receipt: str) -> list[Message]:
        """The messages of a call, with its reply."""
        query = "SELECT record FROM calls WHERE receipt = ? AND choice = 0"
        if not (found := self._log.db.execute(query, (receipt,)).fetchone()):
            raise Skip(Reason.NO_HISTORY, receipt[:80])
        call = json.loads(found[0])["call"]
        return list(map(Message.from_json, [*call["messages"], call["response"]]))
