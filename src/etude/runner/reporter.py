"""What a runner reports to the store."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace

from etude.config.secrets import Redactor, concealed
from etude.runner.agent.harness import RunnerFault
from etude.schema.errors import InputError
from etude.schema.limits import MAX_SPANS, TOO_MANY_SPANS
from etude.schema.records import Rollout, Span, Status
from etude.store.client import ask
from etude.store.interface import Store
from etude.store.types import RUNNER_FAULT, Lease, Outcome, StaleAttempt, StoreUnavailable

_ERROR_END_LENGTH = 600


class AttemptReporter:
    """Sends one attempt's spans and outcome to the store, in order and with secrets masked."""

    def __init__(self, store: Store, lease: Lease, redact: Redactor) -> None:
        self._store, self._lease, self._redact = store, lease, redact.also(lease.key)
        self._lock = threading.Lock()
        self._spans: list[Span] = []
        self._refusal: str | None = None
        self.is_open = True

    def add(self, span: Span) -> None:
        """Queues a span. A reward is sent at once, to reach the store before the next call."""
        if len(self._spans) >= MAX_SPANS:
            self._refusal = TOO_MANY_SPANS
        if self._refusal:
            return
        safe = Span(**self._redact(vars(replace(span, name=_whole(span.name)))))
        with self._lock:
            self._spans.append(safe)
        spans = self._take() if span.kind == "reward" else []
        while spans and self.is_open:
            with contextlib.suppress(StoreUnavailable):
                with contextlib.suppress(StaleAttempt), self._noting_refusal():
                    self._store.add_spans(self._lease, spans)
                return

    @contextlib.contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        """Has spans that the store refuses fail their attempt, and not the runner."""
        try:
            yield
        except InputError as error:
            self._refusal = str(error)

    async def finish(self, outcome: Outcome) -> Rollout:
        if (spans := self._take()) and not self._refusal:
            with self._noting_refusal():
                await ask(self._store.add_spans, self._lease, spans)
        if self._refusal:
            outcome = Outcome(Status.ERRORED, error=self._refusal)
        # Masked before it is shortened, since part of a secret would not be found.
        error = outcome.error and _shortened(_whole(concealed(self._redact(outcome.error))))
        safe = replace(outcome, error=error, metrics=self._redact(outcome.metrics))
        if isinstance(outcome, RunnerFault):
            # Or the store would blame the error on a full context that the agent had got over.
            await ask(self._store.add_fault, self._lease, safe, RUNNER_FAULT)
        return await ask(self._store.finish, self._lease, safe)

    def _take(self) -> list[Span]:
        with self._lock:
            spans, self._spans = self._spans, []
        return spans


def _whole(text: str) -> str:
    """Replaces half characters, which Parquet refuses."""
    return text.encode(errors="replace").decode()


def _shortened(text: str) -> str:
    size = _ERROR_END_LENGTH
    return text if len(text) <= 2 * size else f"{text[:size]} ... {text[-size:]}"
