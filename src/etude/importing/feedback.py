"""Verdicts as feedback. They are added last, when all the calls of a command are known."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from etude.data.examples.fields import is_missing, snake_case
from etude.importing.columns import read_time
from etude.importing.entries import Entry, Reason, Skip, Verdict, guarded
from etude.importing.receipts import Receipts, Target
from etude.importing.replies import read_correction
from etude.importing.scores import UNIT, Scale, is_inverse, is_score, read_score, scale_of
from etude.schema.identity import digest, file_digest
from etude.schema.text import json_text
from etude.schema.traffic import Feedback
from etude.traffic.log import TrafficLog
from etude.traffic.retention import Retention

_KEY = "import-"
_ROWS_AT_ONCE = 2000
_NONE = re.compile(r"\s*(#?n/a|[-\u2013\u2014]+)\s*", re.IGNORECASE)  # as people fill an empty cell
_LAST_IMPORTED = f"""
    SELECT score, correction, comment FROM feedback
    WHERE {{}} = :name AND key GLOB '{_KEY}*' AND at = coalesce(:at, at)
    AND is_by_model = :is_by_model ORDER BY number DESC"""


class FeedbackWriter:
    """Holds a command's verdicts, and adds those that say something new.

    `name` chooses among the kinds of score, and `scale` says what their numbers mean.
    """

    def __init__(
        self,
        log: TrafficLog,
        receipts: Receipts,
        retention: Retention,
        name: str | None,
        scale: Scale | None,
    ) -> None:
        self._log, self._receipts, self._retention = log, receipts, retention
        self._name, self._scale, self._now = name, scale, time.time()
        self._verdicts: dict[Path, list[Verdict]] = defaultdict(list)
        # By what it is about, its time if it has one, and whether a model gave it.
        self._said: dict[tuple[Target, float | None, bool], tuple[str, Feedback]] = {}
        self.taken = 0

    def add(self, path: Path, verdict: Verdict) -> None:
        self._verdicts[path].append(verdict)

    def finish(self, paths: list[Path]) -> Iterator[Entry]:
        scored = [v for each in self._verdicts.values() for v in each if not is_missing(v.score)]
        names = sorted({v.name for v in scored if v.name and not v.is_by_model})
        for path in filter(self._verdicts.__contains__, paths):
            scales, source = self._scales(self._verdicts[path]), file_digest(path)
            for verdict in self._verdicts[path]:
                if objection := self._objection(verdict, names):
                    yield objection
                else:
                    scale = scales.get(verdict.name or verdict.column)
                    yield from guarded(verdict.place, self._read, verdict, scale, source)
        new = []
        for (target, at, _), (place, feedback) in self._said.items():
            if self._is_known(feedback, target, at):
                yield Skip(Reason.ALREADY_THERE, place=place)
            else:
                new.append(feedback)
        rest = iter(new)
        while batch := list(islice(rest, _ROWS_AT_ONCE)):
            self.taken += self._log.add_feedback(batch)

    def _objection(self, verdict: Verdict, names: list[str]) -> Skip | None:
        """Why a named score is not the one to learn from. Toxicity and thumbs must not mix."""
        if verdict.name and self._name and not is_missing(verdict.score):
            is_chosen = snake_case(verdict.name) == self._name
            return None if is_chosen else Skip(Reason.OTHER_SCORE, verdict.name, verdict.place)
        if verdict.is_by_model:
            return Skip(Reason.MODEL_LABELLED, verdict.name, verdict.place)
        if verdict.name and names[1:] and not is_missing(verdict.score):
            return Skip(Reason.NEEDS_NAME, ", ".join(names[:20]), verdict.place)
        return None

    def _scales(self, verdicts: list[Verdict]) -> dict[str, Scale | None]:
        numbers = defaultdict(set)
        for verdict in verdicts:
            if is_score(verdict.score) and isinstance(score := read_score(verdict.score), float):
                numbers[verdict.name or verdict.column].add(score)
        return {name: scale_of(name, scores, self._scale) for name, scores in numbers.items()}

    def _share(self, verdict: Verdict, scale: Scale | None) -> float | None:
        name = verdict.name or verdict.column
        if isinstance(score := read_score(verdict.score), bool):
            # That a reply is toxic is no praise.
            inverted = self._scale if self._scale == Scale(1, 0) else None
            scale = inverted if is_inverse(name) else UNIT
        if score is None:
            return None
        if not scale:
            raise Skip(Reason.NEEDS_SCALE, f"`{name}` is {verdict.score!s:.40}")
        return scale.share(score)

    def _read(self, verdict: Verdict, scale: Scale | None, source: str) -> Iterator[Entry]:
        score, at = self._share(verdict, scale), read_time(verdict.at)
        is_none = is_missing(verdict.correction) or _NONE.fullmatch(str(verdict.correction))
        correction = None if is_none else read_correction(verdict.correction)
        comment = None if is_missing(verdict.comment) else str(verdict.comment).strip()
        if score is None and not (correction or comment):
            raise Skip(Reason.NO_VERDICT)
        json_text([correction, comment]).encode()
        if verdict.receipt and not self._log.has(verdict.receipt):
            raise Skip(Reason.NOT_KEPT)
        target = (
            Target(verdict.receipt)
            if verdict.receipt
            else self._receipts.find(verdict.ids, verdict.session)
        )
        given = Feedback(at or self._now, *target, score, correction, comment)
        if not (kept := self._retention.feedback(given)):
            raise Skip(Reason.NOT_KEPT)
        about = target, at, verdict.is_by_model
        if earlier := self._said.pop(about, None):
            yield Skip(Reason.REPLACED, place=earlier[0])
            kept = _after(earlier[1], kept)
        key = _KEY + digest(source, *about, kept.score, kept.correction, kept.comment)
        self._said[about] = verdict.place, replace(kept, key=key, is_by_model=verdict.is_by_model)

    def _is_known(self, feedback: Feedback, target: Target, at: float | None) -> bool:
        """Whether this very file gave it before, or another did and none has changed it since."""
        db, column = self._log.db, "receipt" if target.receipt else "session"
        if db.execute("SELECT 1 FROM feedback WHERE key = ?", (feedback.key,)).fetchone():
            return True
        about = vars(feedback) | {"name": target.receipt or target.session, "at": at}
        last = db.execute(_LAST_IMPORTED.format(column), about).fetchone()
        correction = feedback.correction and json.dumps(feedback.correction)
        return bool(last == (feedback.score, correction, feedback.comment))


def _after(earlier: Feedback, later: Feedback) -> Feedback:
    """Both as one. A new score or correction replaces the old pair, and a comment only its like."""
    is_silent = later.score is None and later.correction is None
    rating = earlier if is_silent else later
    comment = later.comment or earlier.comment
    return replace(later, score=rating.score, correction=rating.correction, comment=comment)
