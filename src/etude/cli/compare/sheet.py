"""Lays one task out as text: what both versions were told, their answers, and any references."""

from collections.abc import Iterator
from itertools import takewhile
from statistics import fmean

from etude.cli.compare.answers import TaskTranscripts
from etude.data.examples.fields import snake_case
from etude.data.examples.messages import holds_messages
from etude.data.examples.reading import PROMPT, to_example
from etude.data.rows import Row
from etude.report.turns import Turn, excerpt, message_turns, turns_of
from etude.schema.errors import InputError
from etude.schema.records import Json
from etude.schema.transcripts import Transcript
from etude.utils.columns import GUTTER, beside, wrap

_NARROWEST_COLUMN = 24
_SHORT = 300  # characters of a field or a span; replies are shown whole

Column = tuple[str, list[Turn]]


def sheets(found: list[TaskTranscripts], names: list[str], width: int) -> Iterator[list[str]]:
    """The lines of each task. The last one's end with the mean rewards."""
    before: list[Turn] = []
    for number, answers in enumerate(found, 1):
        turns = [turns_of(transcript) for transcript in answers.transcripts]
        alike = takewhile(
            lambda b: b[0] == b[1] and b[0].kind == "prompt", zip(*turns, strict=False)
        )
        prompt = [both[0] for both in alike]
        references, shown = _references(answers.task.fields)
        lines = [*wrap(f"Task {number} of {len(found)}", width), "=" * width]
        lines += _fields(answers.task.fields, prompt, shown, width)
        lines += _turns([_unless_seen(turn, before) for turn in prompt], width)
        sides = zip(names, answers.transcripts, turns, strict=True)
        lines += _columns([_side(name, t, own[len(prompt) :]) for name, t, own in sides], width)
        lines += [*_columns(references, width), ""]
        yield lines + (wrap(_means(found, names), width) if number == len(found) else [])
        before = prompt


def _side(name: str, transcript: Transcript, turns: list[Turn]) -> Column:
    rollout = transcript.rollout
    reward = "no reward" if rollout.reward is None else f"reward {rollout.reward:g}"
    status = "" if rollout.status == "succeeded" else f", {rollout.status}"
    error = [Turn("note", "error", rollout.error)] if rollout.error else []
    return f"{name}: {reward}{status}", turns + error


def _references(fields: Json) -> tuple[list[Column], list[str]]:
    """The replies that a task has, and the fields that it is an example by."""
    try:
        example = to_example(Row("a task", fields), is_task=True)
    except InputError:
        # An agent's own tasks may have them beside a question of any form.
        shown = [name for name in ("chosen", "rejected") if fields.get(name) is not None]
        replies = {name: [{"content": fields[name] or str(fields[name])}] for name in shown}
    else:
        shown = example.columns
        sides = {"chosen": example.chosen, "rejected": example.rejected}
        sides = sides if example.rejected else {"reference": [example.question]}
        replies = {name: [turn.reply for turn in turns] for name, turns in sides.items()}
    columns = [
        (name, [turn for reply in said for turn in message_turns(reply, "reply", "assistant")])
        for name, said in replies.items()
    ]
    return columns, shown


def _fields(fields: Json, prompt: list[Turn], shown: list[str], width: int) -> list[str]:
    """The lines of the fields that are not shown anyway."""
    told = "\n".join(turn.text for turn in prompt)
    lines = []
    for name, value in fields.items():
        is_told = isinstance(value, str) and " " in value and value in told
        # An agent of the user's own may have told the model something else, or nothing.
        is_untold = (
            snake_case(name) in PROMPT and not holds_messages(value) and str(value) not in told
        )
        is_example = name in shown and not is_untold
        if not (is_told or is_example):
            lines += wrap(f"{name}: {_short(value)}", width)
    return lines


def _unless_seen(turn: Turn, before: list[Turn]) -> Turn:
    is_repeated = turn in before and len(turn.text) > _SHORT
    return Turn(turn.kind, turn.label, "(as in the last task)") if is_repeated else turn


def _columns(columns: list[Column], width: int) -> list[str]:
    """The columns side by side, or one below the other where there is no room for two."""
    half = (width - len(GUTTER)) // 2
    if len(columns) == 2 and half >= _NARROWEST_COLUMN:
        return ["", *beside(_column(columns[0], half), _column(columns[1], half), half)]
    return [line for column in columns for line in ["", *_column(column, width)]]


def _column(column: Column, width: int) -> list[str]:
    title, turns = column
    return [*wrap(title, width), "-" * width, *_turns(turns, width)]


def _turns(turns: list[Turn], width: int) -> list[str]:
    lines = []
    for turn in turns:
        text = _short(turn.text) if turn.kind == "note" else turn.text
        lines += wrap(f"{turn.label}:", width)
        lines += [f"  {line}".rstrip() for line in wrap(text or "(empty)", width - 2)]
    return lines


def _short(value: object) -> str:
    part = excerpt(value, _SHORT)
    return f"{part.head} [{part.cut:,} characters cut] {part.tail}" if part.cut else part.head


def _means(found: list[TaskTranscripts], names: list[str]) -> str:
    means = []
    for side, name in enumerate(names):
        rewards = [answers.transcripts[side].rollout.reward for answers in found]
        scored = [reward for reward in rewards if reward is not None]
        gaps = f" ({missing} unscored)" if (missing := len(rewards) - len(scored)) else ""
        means.append(f"{name} {f'{fmean(scored):.3f}' if scored else 'none'}{gaps}")
    return f"Mean reward on the tasks shown: {', '.join(means)}."
