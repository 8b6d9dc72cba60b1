"""Stamps, which say whose text a trace or a page shows, so that erasure need not search for it."""

import math
import re
from dataclasses import dataclass

from etude.schema.records import Json
from etude.schema.traffic import Episode, session_hash

STAMP = r"-?[0-9]+(?: [0-9a-f]{16})+"


def episode_in(fields: Json) -> Episode | None:
    """The episode that a task is, if it came from traffic."""
    stored = fields.get("episode")
    is_episode = "voter" in fields and isinstance(stored, dict) and "episode_id" in stored
    return Episode.from_task(fields) if is_episode else None


def stamp(at: float, voter: str, session: str | None) -> str:
    """When an episode began, with the hashes of its voter and of any session."""
    return f"{math.floor(at)} {voter}" + (f" {session_hash(session)}" if session else "")


def stamp_of(episode: Episode) -> str:
    first = episode.calls[0]
    return stamp(first.call.started_at, first.voter, first.session)


def stamp_in(fields: Json) -> str | None:
    """A task's stamp, if it came from traffic. A training rollout's has that and no episode."""
    if episode := episode_in(fields):
        return stamp_of(episode)
    found = str(fields.get("stamp"))
    return found if "voter" in fields and re.fullmatch(STAMP, found) else None


@dataclass(frozen=True)
class Unwanted:
    """The traffic that must go: all of these users and sessions, and all from before a time."""

    hashes: frozenset[str] = frozenset()
    before: float = -math.inf

    def covers(self, stamp: str) -> bool:
        began_at, *hashes = stamp.split()
        return int(began_at) < self.before or not self.hashes.isdisjoint(hashes)

    def covers_task(self, fields: Json) -> bool:
        return (found := stamp_in(fields)) is not None and self.covers(found)
