"""What the Responses API remembers between requests: in memory, bounded, and private to a key."""

import hashlib
import hmac
import json
import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass

from cachetools import LRUCache

from etude.schema.records import Json
from etude.utils.http import ApiError

MAX_STATE_BYTES = 2**27
_ENTRY_BYTES = 500  # what Python takes for an entry, beside its content
_NONCE_LENGTH, _SIGNATURE_LENGTH = 24, 16
# Stands for a response that has not ended, or was deleted.
_ABSENT = b"null"


class ResponseStore:
    """One server's responses and their conversations. What was used longest ago goes first.

    With `is_loss_a_fault`, asking for what had to go is the server's error and not the client's.
    """

    def __init__(self, is_loss_a_fault: bool = False, max_bytes: int = MAX_STATE_BYTES) -> None:
        self.is_loss_a_fault, self._lock = is_loss_a_fault, threading.Lock()
        self._entries = LRUCache[str, bytes](max_bytes, lambda entry: len(entry) + _ENTRY_BYTES)

    @property
    def size(self) -> float:
        return self._entries.currsize

    def of(self, key: str) -> "OwnResponses":
        return OwnResponses(self, key.encode())

    def get(self, name: str) -> bytes | None:
        with self._lock:
            return self._entries.get(name)

    def put(self, name: str, entry: bytes) -> None:
        with self._lock, suppress(ValueError):  # it alone is too large, and so is lost at once
            self._entries.pop(name, None)
            self._entries[name] = entry


@dataclass(frozen=True)
class OwnResponses:
    """The stored responses of one API key.

    An id is signed with the key, which tells one that was lost from one that never was the key's.
    A message names the one before it by its hash, so conversations share the start that they have
    in common, whether the client chains them or sends each whole.
    """

    _store: ResponseStore
    _key: bytes

    def new_id(self) -> str:
        nonce = secrets.token_hex(_NONCE_LENGTH // 2)
        self._store.put(response_id := self._signed(nonce), _ABSENT)
        return response_id

    def keep(self, response: Json, conversation: list[Json]) -> None:
        last = ""
        for message in conversation:
            entry = _packed(last, message)
            self._store.put(last := hmac.new(self._key, entry, hashlib.sha256).hexdigest(), entry)
        self._store.put(response["id"], _packed(last, response))

    def response(self, response_id: str) -> Json | None:
        return found[1] if (found := self._find(response_id)) else None

    def conversation(self, response_id: str) -> list[Json] | None:
        """The chat messages up to the end of a response, without its instructions."""
        if not (found := self._find(response_id)):
            return None
        name, messages = found[0], []
        while name:
            if not (found := self._read(name)):
                return None
            name, message = found
            messages.append(message)
        return messages[::-1]

    def delete(self, response_id: str) -> bool:
        if is_there := bool(self._find(response_id)):
            self._store.put(response_id, _ABSENT)
        return is_there

    def _signed(self, nonce: str) -> str:
        signature = hmac.new(self._key, nonce.encode(), hashlib.sha256).hexdigest()
        return f"resp_{nonce}{signature[:_SIGNATURE_LENGTH]}"

    def _find(self, response_id: str) -> tuple[str, Json] | None:
        signed = self._signed(response_id.removeprefix("resp_")[:_NONCE_LENGTH])
        is_own = hmac.compare_digest(signed.encode(), response_id.encode())
        return self._read(response_id) if is_own else None

    def _read(self, name: str) -> tuple[str, Json] | None:
        if (entry := self._store.get(name)) is None and self._store.is_loss_a_fault:
            message = (
                "The gateway has lost a stored response that the agent asks for: it was restarted, "
                "or the running attempts store more than it can hold. Lower runners.concurrency."
            )
            raise ApiError(500, "state_lost", message)
        found = json.loads(entry or _ABSENT)
        return (found[0], found[1]) if found else None


def _packed(before: str, content: Json) -> bytes:
    return json.dumps([before, content], ensure_ascii=False).encode()
