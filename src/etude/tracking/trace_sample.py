"""Picks the few rollouts that become traces, and cuts them down to fit a run's record."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude.algorithms.advantages import rewards_of, scored_groups
from etude.schema.layout import ROLLOUTS_FILE, START, Project
from etude.schema.records import Call, Json, Rollout, Span, Status
from etude.schema.tables import ROLLOUTS, read_transcripts
from etude.schema.text import printable
from etude.schema.transcripts import Transcript, steps
from etude.tracking.record import Trace, TraceSpan

_VALIDATION_TASKS = 3
_TRAINED_VERSIONS = 6
_MOST_SPANS = 40
_TRACE_BYTES = 30_000
_TEXT_LENGTHS = (4000, 1000, 250, 60)


def sample_traces(project: Project, names: list[str], candidate: str) -> dict[str, list[Trace]]:
    """By version. None is of a test task, so reading them teaches nothing about those."""
    traces: dict[str, list[Trace]] = defaultdict(list)
    trained = names[1:]
    picks = {n * (len(trained) - 1) // (_TRAINED_VERSIONS - 1) for n in range(_TRAINED_VERSIONS)}
    for name in (name for number, name in enumerate(trained) if number in picks):
        folder = project.rollouts(name)
        traces[name] += _traces(folder, _best_and_worst(_rollouts(folder)))
    before, after = (
        {r.task_id: r for r in _rollouts(project.evaluation(name))} for name in (START, candidate)
    )
    tasks = [task for task in before if task in after]
    tasks.sort(key=lambda task: -_spread([before[task], after[task]]))
    for name, rollouts in {START: before, candidate: after}.items():
        chosen = [rollouts[task] for task in tasks[:_VALIDATION_TASKS]]
        traces[name] += _traces(project.evaluation(name), chosen)
    return traces


def _rollouts(folder: Path) -> list[Rollout]:
    return list(ROLLOUTS.read(folder / ROLLOUTS_FILE))


def _spread(rollouts: list[Rollout]) -> float:
    rewards = rewards_of(rollouts)
    return max(rewards) - min(rewards) if rewards else 0.0


def _best_and_worst(rollouts: list[Rollout]) -> list[Rollout]:
    """Of the group that had the most to teach; and one that failed, if any did."""
    widest = max(scored_groups(rollouts), key=_spread, default=[])
    ranked = sorted(widest, key=lambda rollout: rollout.reward or 0.0)
    # A file's row that is cancelled may be a test task.
    failed = [r for r in rollouts if r.error and r.status is not Status.CANCELLED]
    return ranked[-1:] + ranked[:1] + failed[:1]


def _traces(folder: Path, rollouts: list[Rollout]) -> list[Trace]:
    return [to_trace(t) for t in read_transcripts(folder, {r.rollout_id for r in rollouts})]


def to_trace(transcript: Transcript) -> Trace:
    rollout, calls = transcript.rollout, transcript.calls
    replies = [call.response.get("content") for call in calls if not call.auxiliary]
    parts: list[TraceSpan | Span] = [*_call_spans(calls), *transcript.spans]
    parts.sort(key=lambda part: part.started_at)
    left_out = max(0, len(parts) - _MOST_SPANS)
    # How it began and how it ended.
    del parts[_MOST_SPANS // 2 : _MOST_SPANS // 2 + left_out]
    positions = {part.span_id: n for n, part in enumerate(parts, 1) if isinstance(part, Span)}
    whole = TraceSpan(
        name=f"{rollout.version} on a {rollout.split} task",
        kind="AGENT",
        parent=None,
        started_at=rollout.started_at or rollout.ended_at or 0.0,
        ended_at=rollout.ended_at or 0.0,
        inputs=rollout.task,
        outputs={"reward": rollout.reward, "reply": replies[-1] if replies else None},
        attributes={"metrics": rollout.metrics or None, "spans_left_out": left_out or None},
        error=rollout.error,
    )
    spans = [whole, *(_own_span(p, positions) if isinstance(p, Span) else p for p in parts)]
    names = ("rollout_id", "task_id", "version", "split", "status")
    tags = {name: str(getattr(rollout, name)) for name in names}
    for length in _TEXT_LENGTHS:
        cut = [_cut_span(span, length) for span in spans]
        trace = Trace(tags=tags, reward=rollout.reward, spans=cut)
        if len(trace.model_dump_json()) <= _TRACE_BYTES:
            break
    return trace


def _call_spans(calls: list[Call]) -> Iterator[TraceSpan]:
    """A call shows the messages that no earlier call has shown."""
    for number, step in enumerate(steps(calls)):
        call = step.call
        usage = {
            "input_tokens": call.prompt_tokens,
            "output_tokens": call.completion_tokens,
            "total_tokens": call.prompt_tokens + call.completion_tokens,
        }
        yield TraceSpan(
            name=call.agent or (call.model if call.auxiliary else "policy"),
            kind="CHAT_MODEL",
            parent=0,
            started_at=call.started_at,
            ended_at=call.ended_at,
            inputs={"messages": step.messages},
            outputs={"choices": [{"message": call.response, "finish_reason": call.finish_reason}]},
            attributes={
                "mlflow.chat.tokenUsage": usage,
                "mlflow.chat.tools": step.tools,
                "step_reward": call.step_reward,
            },
        )
        for use in call.response.get("tool_calls") or []:
            yield _tool_span(use, call, calls[number + 1 :])


def _tool_span(use: Json, asked_in: Call, later: list[Call]) -> TraceSpan:
    """The gateway sees no tool run, only its result in a later call."""
    results = (
        (message.get("content"), call.started_at)
        for call in later
        for message in call.messages
        if message.get("tool_call_id") == use["id"]
    )
    result, ended_at = next(results, (None, asked_in.ended_at))
    return TraceSpan(
        name=use["function"]["name"],
        kind="TOOL",
        parent=0,
        started_at=asked_in.ended_at,
        ended_at=ended_at,
        inputs=use["function"]["arguments"],
        outputs=result,
    )


def _own_span(span: Span, positions: dict[str, int]) -> TraceSpan:
    is_reward = span.kind == "reward"
    return TraceSpan(
        name=f"reward: {span.name}" if is_reward else span.name,
        kind="EVALUATOR" if is_reward else "UNKNOWN",
        parent=positions.get(span.parent_id or "", 0),
        started_at=span.started_at,
        ended_at=span.ended_at,
        outputs=span.attributes,
        error=str(span.attributes.get("error") or "") or None,
    )


def _cut_span(span: TraceSpan, length: int) -> TraceSpan:
    texts = ("name", "inputs", "outputs", "attributes", "error")
    return span.model_copy(update={name: _cut(getattr(span, name), length) for name in texts})


def _cut(value: Any, length: int) -> Any:
    """A list keeps its end, where a conversation has its question."""
    if isinstance(value, str):
        return printable(value if len(value) <= length else f"{value[:length]}…")
    if isinstance(value, list):
        return [_cut(item, length) for item in value[-length // 20 :]]
    if isinstance(value, dict):
        return {printable(key): _cut(value[key], length) for key in list(value)[: length // 4]}
    return value
