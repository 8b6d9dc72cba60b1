"""Replies that the model did not sample, a file's or a teacher's, in the model's own ids."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from etude.chat.omissions import WholeTurnWriter
from etude.chat.renderer import Refused, Renderer
from etude.chat.stopping import stop_ids
from etude.chat.turns import TurnWriter
from etude.config.secrets import restored
from etude.config.settings import DataSettings, ModelSettings
from etude.data.dataset import read_rows
from etude.data.examples.leaks import LeakDetector
from etude.data.examples.reading import Example, Turn, to_example
from etude.data.fields import to_task
from etude.data.rows import Row
from etude.engines.hub import model_folder
from etude.schema.errors import MissingValue, Unsupported
from etude.schema.identity import digest
from etude.schema.layout import CALLS_FILE, ROLLOUTS_FILE, SPANS_FILE, Project
from etude.schema.records import Call, Json, Rollout, Status, Task
from etude.schema.resources import is_trained_agent
from etude.schema.sampling import FIXED_NOW
from etude.schema.tables import CALLS, ROLLOUTS, SPANS, TASKS

log = logging.getLogger(__name__)


def read_examples(file: str, data: DataSettings, algorithm: str, root: Path) -> list[Row]:
    """Checked. A file that holds the tasks too is read as they are."""
    source = data if file == data.path else DataSettings(path=file)
    rows = [
        Row(row.place, to_task(row, source.fields, {}).fields) for row in read_rows(source, root)
    ]
    for row in rows:
        if not to_example(row).rejected and algorithm == "dpo":
            raise MissingValue(f"{row.place}: DPO needs `prompt`, `chosen` and `rejected`.")
    return rows


def record_file(
    project: Project,
    file: str,
    data: DataSettings,
    algorithm: str,
    model: ModelSettings,
    pattern: Rollout,
    out: Path,
) -> None:
    """Each row becomes a group, and each of its replies a call. A file has no rewards."""
    voice, training = _Voice(model, project.root), list(TASKS.read(project.tasks("train")))
    writer_for = cache(voice.whole_writer)
    if file == data.path:
        rows = [(f"{file}, task {task.task_id}", task) for task in training]
    else:
        found = read_examples(file, data, algorithm, project.root)
        rows = [(row.place, Task(digest(row.values), row.values)) for row in found]
    held_out = [task for split in ("val", "test") for task in TASKS.read(project.tasks(split))]
    secret = LeakDetector(held_out, training)
    rollouts: list[Rollout] = []

    def calls() -> Iterator[Call]:
        for number, (place, task) in enumerate(rows):
            example, group_id = (
                to_example(Row(place, task.fields)),
                digest(pattern.rollout_id, number),
            )
            sides = [example.chosen, example.rejected][: 1 + (algorithm == "dpo")]
            writer = writer_for(example.enable_thinking)
            try:
                made = [
                    _call(f"{group_id}-{side}", index, turn, example.tools, writer, file)
                    for side, turns in enumerate(sides)
                    for index, turn in enumerate(turns)
                ]
            except Refused as error:
                cause = "`enable_thinking`: " * (error.param == "enable_thinking")
                raise Unsupported(f"{place}: {cause}{error}") from None
            reason = _objection(example, made, secret, model.max_model_len)
            rollouts.extend(
                replace(
                    pattern,
                    rollout_id=f"{group_id}-{side}",
                    task_id=task.task_id,
                    group_id=group_id,
                    task=task.fields,
                    status=Status.CANCELLED if reason else Status.SUCCEEDED,
                    error=reason,
                )
                for side in range(len(sides))
            )
            yield from [] if reason else made

    CALLS.write(out / CALLS_FILE, calls())
    ROLLOUTS.write(out / ROLLOUTS_FILE, rollouts)
    SPANS.write(out / SPANS_FILE, [])
    log.info("Read %d examples from %s.", len(rows), file)


def retell(out: Path, model: ModelSettings, trained_agents: str | None, root: Path) -> None:
    """Gives a teacher's calls the ids with which the model would have made them."""
    writer = _Voice(model, root).writer(model.enable_thinking)

    def retold(call: Call) -> Call:
        call = replace(call, trainable=False, prompt_ids=[], completion_ids=[], logprobs=[])
        if call.auxiliary or not (call.is_chat and is_trained_agent(call.agent, trained_agents)):
            return call
        is_whole = call.finish_reason in ("stop", "tool_calls")
        try:
            # The store has references where the teacher read and wrote the values of variables.
            messages, tools, response = restored((call.messages, call.tools or [], call.response))
            prompt, reply = writer.ids(messages, tools, response, is_whole=is_whole)
        except Refused as error:
            raise Unsupported(f"the teacher's rollout {call.rollout_id}: {error}") from None
        fits = bool(reply) and len(prompt + reply) <= model.max_model_len
        return replace(call, trainable=fits, prompt_ids=prompt, completion_ids=reply)

    CALLS.write(out / CALLS_FILE, map(retold, CALLS.read(out / CALLS_FILE)))


class _Voice:
    """The model's chat template and end tokens, from which its writers are made."""

    def __init__(self, model: ModelSettings, root: Path) -> None:
        from etude.chat.template import ChatTemplate

        self._chat = ChatTemplate(folder := model_folder(model, root))
        self._renderer = Renderer(self._chat, model.tool_format, FIXED_NOW)
        self._ends, self._thinking = stop_ids(folder, self._chat.tokenizer), model.enable_thinking
        if not self._ends:
            raise Unsupported(f"{model.path} has no end token, so it could never learn to stop.")

    def writer(self, thinking: bool | None) -> TurnWriter:
        return TurnWriter(self._chat, self._renderer, thinking, self._ends[0], {*self._ends})

    def whole_writer(self, thinking: bool | None) -> WholeTurnWriter:
        thinking = self._thinking if thinking is None else thinking
        return WholeTurnWriter(self.writer(thinking), self._chat, self._renderer, thinking)


def _call(
    rollout_id: str, index: int, turn: Turn, tools: list[Json], writer: WholeTurnWriter, file: str
) -> Call:
    prompt_ids, completion_ids = writer.ids(turn.messages, tools, turn.reply)
    return Call(
        rollout_id=rollout_id,
        attempt=0,
        index=index,
        model=file,
        weights_id="",
        trainable=True,
        messages=turn.messages,
        tools=tools or None,
        response=turn.reply,
        prompt_ids=prompt_ids,
        completion_ids=completion_ids,
        prompt_tokens=len(prompt_ids),
        completion_tokens=len(completion_ids),
        logprobs=[],
        temperature=1.0,
        sampling={},
        finish_reason="tool_calls" if "tool_calls" in turn.reply else "stop",
        started_at=0.0,
        ended_at=0.0,
    )


def _objection(example: Example, calls: list[Call], secret: LeakDetector, limit: int) -> str | None:
    """The ledger's reason to leave it out."""
    if example in secret:
        return "held_out"
    if example.chosen == example.rejected:
        return "same_replies"
    is_long = any(len(call.prompt_ids + call.completion_ids) > limit for call in calls)
    return "too_long" if is_long else None
