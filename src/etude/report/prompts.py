"""How the candidate's prompt templates differ from its rival's, and the searches behind them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Literal

from etude.gate.decision import Decision
from etude.history.folder import History
from etude.report.turns import Excerpt, excerpt
from etude.schema.files import read_json
from etude.schema.layout import CHAMPION, ENDPOINT, SEARCH_FILE, START, Project
from etude.schema.records import Json
from etude.schema.resources import PromptTemplate, Resource, read_resources, saved_form

_WORDS = re.compile(r"\w+|\s+|.")
_MOST_WORDS = 3000  # matching takes quadratic time
_LEAST_LIKENESS = 0.4  # below this, marks on single words are harder to read than two texts
_UNCHANGED = 600
_CHANGED = 20_000

Kind = Literal["same", "removed", "added"]


@dataclass(frozen=True)
class DiffPiece:
    kind: Kind
    text: Excerpt


@dataclass(frozen=True)
class PromptDiff:
    name: str
    rival: str
    pieces: list[DiffPiece]


@dataclass(frozen=True)
class SearchRecord:
    version: str
    record: Json


def diffs(project: Project, decision: Decision, rival: str) -> list[PromptDiff]:
    """Each template is set against the rival's or, if that is the same, against v0's."""
    start, history = read_resources(project.checkpoint(START)), History.of(project)
    earlier = {START: start}
    if rival == CHAMPION and decision.champion_id and history.has_version(decision.champion_id):
        stored = history.stored(decision.champion_id)
        earlier = {rival: start | read_resources(stored.checkpoint)} | earlier
    elif rival not in (CHAMPION, ENDPOINT):
        earlier = {rival: read_resources(project.checkpoint(rival))} | earlier
    found = []
    for name, resource in read_resources(project.checkpoint(decision.candidate)).items():
        for other, resources in earlier.items():
            if (before := _text(resources.get(name))) != (after := _text(resource)):
                found.append(PromptDiff(name, other, pieces(before, after)))
                break
    return found


def searches(project: Project, versions: Iterable[str]) -> list[SearchRecord]:
    return [
        SearchRecord(name, read_json(path))
        for name in versions
        for folder in project.round_folders(name)
        if (path := folder / "rollouts" / SEARCH_FILE).exists()
    ]


def pieces(before: str, after: str) -> list[DiffPiece]:
    """By lines, and by words within the lines that were edited."""
    parts: list[tuple[Kind, str]] = []
    for is_same, old, new in _blocks(before.splitlines(True), after.splitlines(True)):
        parts += [("same", old)] if is_same else _by_words(old, new)
    return [
        DiffPiece(kind, excerpt(text, _UNCHANGED if kind == "same" else _CHANGED))
        for kind, text in parts
        if text
    ]


def _by_words(before: str, after: str) -> list[tuple[Kind, str]]:
    old, new = _WORDS.findall(before), _WORDS.findall(after)
    blocks = [(False, before, after)]
    if max(len(old), len(new)) <= _MOST_WORDS:
        fine = list(_blocks(old, new))
        kept = sum(len(text) for is_same, text, _ in fine if is_same)
        blocks = fine if kept >= _LEAST_LIKENESS * min(len(before), len(after)) else blocks
    parts: list[tuple[Kind, str]] = []
    for is_same, gone, come in blocks:
        parts += [("same", gone)] if is_same else [("removed", gone), ("added", come)]
    return parts


def _blocks(old: list[str], new: list[str]) -> Iterator[tuple[bool, str, str]]:
    """Spaces alone make no match, or a rewritten phrase would fall into single words."""
    matcher = SequenceMatcher(str.isspace, old, new, autojunk=False)
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        yield tag == "equal", "".join(old[old_start:old_end]), "".join(new[new_start:new_end])


def _text(resource: Resource | None) -> str:
    """A model's address and key stay off the page, as do the values of variables."""
    return str(saved_form(resource)["template"]) if isinstance(resource, PromptTemplate) else ""
