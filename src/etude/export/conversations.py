"""Exports the rollouts that a version learned from, as SFT or preference JSONL."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from etude.algorithms import dpo, sft
from etude.config.plans import AdaptPlan, CollectPlan
from etude.export.destination import new
from etude.export.rows import for_datasets, preference_rows, sft_rows
from etude.gate.decision import title
from etude.history.lookup import find_stored, name_in_run
from etude.schema.errors import Conflict, NotEnoughData, NotFound, UnknownName, suggest
from etude.schema.layout import ROLLOUTS_FILE, START, Project
from etude.schema.records import Call, Json, Rollout, Status, grouped
from etude.schema.resources import is_trained_agent
from etude.schema.tables import TASKS, read_transcripts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Round:
    sampled: list[Rollout]
    written: list[list[Rollout]]  # the rows of a user's file, each with its chosen side first
    calls: dict[str, list[Call]]

    def is_whole(self, rollout: Rollout) -> bool:
        """Whether no reply was cut off, from which a trainer would learn to stop too soon."""
        reasons = {call.finish_reason for call in self.calls[rollout.rollout_id]}
        return not reasons & {"length", "content_filter"}


def export_sft(project: Project, name: str, out: Path, min_reward: float | None) -> None:
    """Exports conversations: by default each round's best, as `algorithm: sft` picks them."""
    name = _with_rollouts(project, name)
    plan = project.plan("adapt", name)
    keys = {"teacher", "top_fraction", "min_reward"}
    given = AdaptPlan.read(plan).algorithm.model_dump(include=keys) if plan.exists() else {}
    own = sft.SftSettings(**given)
    own = own if min_reward is None else own.model_copy(update={"min_reward": min_reward})
    rows: list[Json] = []
    cut_off = 0
    for found in _rounds(project, name, min_reward):
        best = sft.picked(found.sampled, own)
        for rollout in [*best, *(sides[0] for sides in found.written)]:
            if found.is_whole(rollout):
                rows += sft_rows(found.calls[rollout.rollout_id])
            else:
                cut_off += 1
    _report_cut_off(name, cut_off, rows)
    if not rows:
        raise NotEnoughData(
            f"no training rollout of {name} has a chat reply that scored well enough to imitate. "
            f"`etude show {name}` lists the rewards, and --min-reward sets the threshold."
        )
    _write(out, rows)
    log.info("Wrote %d conversations of %s to %s.", len(rows), name, out)


def export_preferences(project: Project, name: str, out: Path, min_reward: float | None) -> None:
    name = _with_rollouts(project, name)
    rows: list[Json] = []
    unlike = cut_off = 0
    for found in _rounds(project, name, min_reward):
        whole = list(filter(found.is_whole, found.sampled))
        cut_off += len(found.sampled) - len(whole)
        pairs = [
            (chosen, rejected)
            for chosen, rejected in dpo.pairs(whole)
            if min_reward is None or (chosen.reward or 0.0) >= min_reward
        ]
        for pair in [*pairs, *(sides for sides in found.written if len(sides) == 2)]:
            made = preference_rows(*(found.calls[rollout.rollout_id] for rollout in pair))
            rows += made
            unlike += not made
    _report_cut_off(name, cut_off, rows)
    if not rows:
        above = "" if min_reward is None else f", the better from {min_reward:g} up"
        raise NotEnoughData(
            f"{name} has no pairs. A pair is two training rollouts of one task with the same "
            f"prompt, different replies and different rewards{above}. Export `sft`, or collect "
            "with a higher collect.group_size or collect.temperature."
        )
    _write(out, rows)
    log.info("Wrote %d pairs of %s to %s.", len(rows), name, out)
    if unlike:
        log.info("Left out %d whose prompts differ, or whose replies do not.", unlike)


def _report_cut_off(name: str, cut_off: int, rows: list[Json]) -> None:
    if cut_off and not rows:
        raise NotEnoughData(
            f"{name} has nothing to export but {cut_off} rollouts with a reply that was cut off. "
            "Collect again with a higher collect.max_tokens."
        )
    if cut_off:
        log.info("Left out %d rollouts with a reply that was cut off.", cut_off)


def _with_rollouts(project: Project, name: str) -> str:
    """The name that the version has in this run."""
    known = [v for v in project.versions() if (project.rollouts(v) / ROLLOUTS_FILE).exists()]
    choices = f"Give --version one of: {', '.join(known)}." if known else "Train first."
    if held := find_stored(project, name):
        if (own := name_in_run(project, held)) is None:
            raise NotFound(f"{title(name)}'s training rollouts went with its run. {choices}")
        name = own
    if name == START:
        raise NotFound(f"{START} is the starting point, and was trained on nothing. {choices}")
    if name not in known:
        raise UnknownName(f"the run has no rollouts of a version '{name}'. {suggest(name, known)}")
    return name


def _rounds(project: Project, name: str, min_reward: float | None) -> Iterator[_Round]:
    plan = project.plan("collect", name)
    agents = CollectPlan.read(plan).collect.trained_agents if plan.exists() else None
    # A version that is left from an earlier run may have trained on what is held out now.
    held_out = {t.task_id for split in ("val", "test") for t in TASKS.read(project.tasks(split))}
    for folder in project.round_folders(name):
        found = [
            transcript
            for transcript in read_transcripts(folder / "rollouts")
            if transcript.rollout.split == "train" and transcript.rollout.task_id not in held_out
        ]
        # A file's rows were never attempted, and those that training left out are cancelled.
        rows = [t.rollout for t in found if t.rollout.status is Status.SUCCEEDED]
        rows = [row for row in rows if not row.attempts and row.reward is None]
        if rows:
            if min_reward is not None:
                raise Conflict(f"{name} learned from a file, so it has no use for --min-reward.")
            yield _Round([], grouped(rows), {t.rollout.rollout_id: t.calls for t in found})
            # Every round reads the same file.
            return
        calls = {t.rollout.rollout_id: [c for c in t.calls if _is_own(c, agents)] for t in found}
        yield _Round([t.rollout for t in found if calls[t.rollout.rollout_id]], [], calls)


def _is_own(call: Call, trained_agents: str | None) -> bool:
    # Not `call.trainable`: a hosted model's replies have no ids, and are worth exporting.
    return call.is_chat and not call.auxiliary and is_trained_agent(call.agent, trained_agents)


def _write(out: Path, rows: list[Json]) -> None:
    # Half a surrogate pair is replaced, since Arrow would refuse the whole file for it.
    with new(out) as partial, partial.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in for_datasets(rows))
