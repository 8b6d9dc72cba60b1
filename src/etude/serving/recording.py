"""What a server notes of a request: the version that answered, and with --record its calls."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Self

from fastapi import Request

from etude.config.sampling import DecodingSettings
from etude.config.settings import TrafficSettings
from etude.engines.model import PendingReply
from etude.gateway.apis.base import ApiRequest
from etude.gateway.response import CallRecorder, call_of, options_of
from etude.schema.identity import digest
from etude.schema.layout import Project
from etude.schema.queries import Query, Reply
from etude.schema.records import Json
from etude.schema.traffic import ServedCall, named_voter, plain_name
from etude.serving.monitoring import RequestNote, note_of
from etude.serving.versions import VersionedReply
from etude.traffic.log import TrafficLog
from etude.traffic.syncing import BucketSync
from etude.traffic.writer import TrafficWriter
from etude.utils.http import ApiError, api_key

SESSION_HEADER, USER_HEADER = "X-Etude-Session", "X-Etude-User"
MAX_NAME_LENGTH = 512
MAX_METADATA_KEYS, MAX_METADATA_BYTES = 64, 2**14
_WAIT_SECONDS = 0.5  # that a reply's end waits for its record


@dataclass(frozen=True)
class Recording:
    """How a server records."""

    writer: TrafficWriter
    explore: float  # the share of sessions
    exploration: DecodingSettings  # with which those are sampled
    bucket: BucketSync | None
    # The receipts of the replies that have not ended, with their voters.
    pending: dict[str, str | None] = field(default_factory=dict)

    @classmethod
    def of(cls, project: Project, traffic: TrafficSettings, exploration: DecodingSettings) -> Self:
        writer = TrafficWriter(folder := TrafficLog.folder_of(project), traffic, project.root)
        bucket = BucketSync(folder, traffic) if traffic.url else None
        return cls(writer, traffic.explore, exploration, bucket)

    @contextmanager
    def running(self) -> Iterator[None]:
        # The bucket ends last, so that it takes the last calls.
        with self.bucket.running() if self.bucket else nullcontext(), self.writer.running():
            yield

    @property
    def health(self) -> Json:
        problems = {
            "recording_error": self.writer.problem,
            "bucket_error": self.bucket and self.bucket.problem,
        }
        return {"recording": not self.writer.problem} | {k: v for k, v in problems.items() if v}

    def explores(self, session: str | None) -> bool:
        draw = int(digest("explore", session), 16) / 2**64 if session else random.random()
        return draw < self.explore and not self.writer.problem


def recorder_for(recording: Recording | None, request: Request, body: ApiRequest) -> CallRecorder:
    if recording and body.is_recorded:
        return _TrafficRecorder(recording, request, body)
    return _VersionRecorder(note_of(request))


class _VersionRecorder(CallRecorder):
    """Names the version in the reply and in the request log, and keeps nothing."""

    def __init__(self, note: RequestNote) -> None:
        self._note, self._answers = note, list[VersionedReply]()

    def begun(self, receipt: str, answers: list[PendingReply]) -> str | None:
        self._answers = [answer for answer in answers if isinstance(answer, VersionedReply)]
        self._note.receipt, self._note.version = receipt, self._answers[0].author.version
        return self._note.version

    async def answered(self, replies: list[Reply | None], was_heard: bool) -> None:
        self._note.prompt_tokens = sum(reply.prompt_tokens for reply in replies if reply)
        self._note.completion_tokens = sum(reply.completion_tokens for reply in replies if reply)


class _TrafficRecorder(_VersionRecorder):
    def __init__(self, recording: Recording, request: Request, body: ApiRequest) -> None:
        super().__init__(note_of(request))
        self._recording, self._key, self._started_at = recording, api_key(request), time.time()
        self._session = checked_name(header_text(request, SESSION_HEADER), SESSION_HEADER)
        self._metadata = _checked_metadata(body.extras.get("metadata", {}))
        self._user = _user(request, body, self._metadata)
        self._explores = recording.explores(self._session)
        self._asked: list[Query] = []

    def adjusted(self, query: Query) -> Query:
        self._asked.append(query)
        if not self._explores:
            return query
        sampling = self._recording.exploration
        return replace(query.exploring(), temperature=sampling.temperature, top_p=sampling.top_p)

    def begun(self, receipt: str, answers: list[PendingReply]) -> str | None:
        self._recording.pending[receipt] = named_voter(self._user, self._session)
        return super().begun(receipt, answers)

    async def answered(self, replies: list[Reply | None], was_heard: bool) -> None:
        await super().answered(replies, was_heard)
        self._recording.pending.pop(self._note.receipt, None)
        writer = self._recording.writer
        if calls := [self._served(at, said, was_heard) for at, said in enumerate(replies) if said]:
            written = asyncio.wrap_future(writer.keep_calls(calls, self._key))
            written.add_done_callback(lambda done: done.exception())  # the writer has reported it
            # Feedback queues behind the call, and so finds it however long that takes.
            if writer.stalled_seconds < _WAIT_SECONDS:
                await asyncio.wait([written], timeout=_WAIT_SECONDS)

    async def failed(self, error: ApiError) -> None:
        # A stream may have shown the start of its reply.
        if self._note.receipt in self._recording.pending:
            await self.answered([answer.break_off() for answer in self._answers], was_heard=False)

    def _served(self, choice: int, reply: Reply, was_heard: bool) -> ServedCall:
        query, author = self._asked[choice], self._answers[choice].author
        call = call_of(query, reply, author, choice, self._started_at)
        return ServedCall(
            self._note.receipt,
            call if was_heard else replace(call, trainable=False),
            author.version,
            self._session,
            self._user,
            self._metadata,
            options_of(query),
            author.base_revision if reply.prompt_ids else "",
        )


def header_text(request: Request, name: str) -> str:
    """A header's value. HTTP leaves its encoding open, and most clients send UTF-8."""
    value = request.headers.get(name, "")
    try:
        return value.encode("latin-1").decode()
    except UnicodeError:
        return value


def checked_name(value: object, param: str) -> str | None:
    """The name of a user, a session or a reply, the same from a header as from a body."""
    if value is None:
        return None
    if type(value) not in (str, int) or len(name := plain_name(str(value))) > MAX_NAME_LENGTH:
        message = f"{param} must be a text of at most {MAX_NAME_LENGTH} characters."
        raise ApiError(400, "invalid_value", message, param)
    return name or None


def _user(request: Request, body: ApiRequest, metadata: Json) -> str | None:
    given = {
        USER_HEADER: header_text(request, USER_HEADER),
        **{param: body.extras.get(param) for param in ("user", "safety_identifier")},
        "metadata.user_id": metadata.get("user_id"),
    }
    return next(filter(None, map(checked_name, given.values(), given)), None)


def _checked_metadata(metadata: object) -> Json:
    size = len(json.dumps(metadata, ensure_ascii=False).encode())
    is_small = size <= MAX_METADATA_BYTES
    if isinstance(metadata, dict) and is_small and len(metadata) <= MAX_METADATA_KEYS:
        return metadata
    limits = f"{MAX_METADATA_KEYS} keys and {MAX_METADATA_BYTES // 2**10} KiB"
    raise ApiError(400, "invalid_value", f"metadata must be an object within {limits}.", "metadata")
