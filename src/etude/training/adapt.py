"""Turns a round's rollouts into messages, token samples and the ledger."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TextIO

from etude.algorithms.base import Algorithm, Credit, RolloutBatch
from etude.algorithms.search import Search
from etude.chat.conversations import to_conversations
from etude.schema import layout
from etude.schema.files import atomic, write_json
from etude.schema.layout import CALLS_FILE, ROLLOUTS_FILE
from etude.schema.memory import read_memory, write_memory
from etude.schema.records import Call, Ledger, Rollout, Sample
from etude.schema.resources import read_resources, write_resources
from etude.schema.tables import CALLS, ROLLOUTS, SAMPLES, open_parquet
from etude.training.samples import to_samples, trainable_calls

log = logging.getLogger(__name__)

_ADVICE = {
    "tied_rewards": "rollouts of the same task all scored the same. Try other tasks, a finer "
    "reward, or a higher collect.temperature or collect.group_size",
    "no_trainable_calls": "the agent did not call llm.base_url, or asked for temperature 0, or "
    "collect.trained_agents matches none of its names; or a teacher's conversations are longer "
    "than model.max_model_len",
    "not_best": "no rollout scored well enough to imitate. Lower algorithm.min_reward, or start "
    "from a teacher or a file",
    "too_long": "the examples are longer than model.max_model_len",
    "too_old": "they took longer than train.max_staleness rounds. Raise it",
    "held_out": "the examples are validation or test tasks",
}
_RECORDS = 1024


def adapt_round(
    source: Path, out: Path, algorithm: Algorithm, too_old: Collection[str] = ()
) -> None:
    """Writes the samples of the rollouts in `source` to `out`."""
    memory, ledger = read_memory(source), Ledger(0, 0, {}, 0)

    def credit_of(rollouts: list[Rollout], calls: Mapping[str, list[Call]]) -> Credit:
        # They are no part of their groups' baselines either.
        fresh = [r for r in rollouts if r.rollout_id not in too_old or r.reward is None]
        old: Credit = {r.rollout_id: "too_old" for r in rollouts if r.rollout_id in too_old}
        return old | algorithm.credit(RolloutBatch(fresh, calls, memory))

    def samples(messages: TextIO) -> Iterator[Sample]:
        nonlocal ledger
        of_round = None
        if algorithm.compares_groups:
            bare = [replace(r, task={}) for r in ROLLOUTS.read(source / layout.ROLLOUTS_FILE)]
            of_round = credit_of(bare, {name: [] for name in with_trainable_calls(source)})
        for rollouts, calls in portions(source):
            trainable = trainable_calls(calls)
            credit = of_round or credit_of(rollouts, trainable)
            made, counted = to_samples(rollouts, trainable, credit, algorithm.weighting)
            ledger += counted
            for of_rollout in calls.values():
                messages.writelines(json.dumps(c) + "\n" for c in to_conversations(of_rollout))
            yield from made

    with atomic(out / layout.MESSAGES_FILE) as partial, partial.open("w", encoding="utf-8") as file:
        SAMPLES.write(out / layout.SAMPLES_FILE, samples(file))
    # What the round found, beside its samples.
    write_resources(out, read_resources(source))
    write_memory(out, memory)
    write_json(out / layout.LEDGER_FILE, asdict(ledger))
    if isinstance(algorithm, Search):
        return
    left_out = ", ".join(f"{count} {reason}" for reason, count in ledger.left_out.items())
    log.info(
        "Training on %d of %d rollouts. Left out: %s.",
        ledger.trained,
        ledger.requested,
        left_out or "none",
    )
    if not ledger.trained and algorithm.trains_weights:
        reason = max(ledger.left_out, key=ledger.left_out.__getitem__)
        log.warning("Warning: nothing to learn from: %s.", _ADVICE.get(reason, reason))


def portions(folder: Path) -> Iterator[tuple[list[Rollout], dict[str, list[Call]]]]:
    """Rollouts, and the calls of each in order. Calls that come early in their file wait."""
    last = {group: at for at, (group,) in enumerate(_rows(folder / ROLLOUTS_FILE, "group_id"))}
    counts = Counter(name for (name,) in _rows(folder / CALLS_FILE, "rollout_id"))
    unread, waiting = CALLS.read(folder / CALLS_FILE), defaultdict[str, list[Call]](list)
    rollouts: list[Rollout] = []
    calls: dict[str, list[Call]] = {}
    size = end = 0
    for at, rollout in enumerate(ROLLOUTS.read(folder / ROLLOUTS_FILE)):
        name = rollout.rollout_id
        while len(waiting[name]) < counts[name]:
            call = next(unread)
            waiting[call.rollout_id].append(call)
        rollouts.append(rollout)
        calls[name] = sorted(waiting.pop(name), key=lambda call: call.index)
        size, end = size + 1 + counts[name], max(end, last[rollout.group_id])
        if at == end and size >= _RECORDS:
            yield rollouts, calls
            rollouts, calls, size = [], {}, 0
    if rollouts:
        yield rollouts, calls


def with_trainable_calls(folder: Path) -> set[str]:
    rows = _rows(folder / CALLS_FILE, "rollout_id", "trainable")
    return {name for name, is_trainable in rows if is_trainable}


def _rows(path: Path, *columns: str) -> Iterator[tuple[Any, ...]]:
    with open_parquet(path) as file:
        for batch in file.iter_batches(columns=columns):
            yield from zip(*(batch[name].to_pylist() for name in columns), strict=True)
