"""Rollouts as MLflow traces.

They are built from MLflow's entities, with ids that follow from the rollout. Its tracer would
choose random ones, write to the process's global tracking URI, and only log a failure.
"""

import json
from typing import Any

from etude.schema.identity import digest
from etude.tracking.record import Trace, TraceSpan

_PREVIEW_LENGTH = 250


def log_traces(client: Any, experiment_id: str, run_id: str, traces: list[Trace]) -> None:
    if not traces:
        return
    from mlflow.tracing.client import TracingClient

    found = client.search_traces(locations=[experiment_id], run_id=run_id, include_spans=False)
    known = {trace.info.trace_id for trace in found}
    wanted = {f"tr-{digest(run_id)}{digest(trace.tags)}": trace for trace in traces}
    new = {trace_id: trace for trace_id, trace in wanted.items() if trace_id not in known}
    if not new:
        return
    tracing = TracingClient(client.tracking_uri)
    spans = [
        _span(trace_id, number, span)
        for trace_id, trace in new.items()
        for number, span in enumerate(trace.spans)
    ]
    try:
        tracing.log_spans(experiment_id, spans)
    except NotImplementedError:
        return  # a server older than 3.4, which can still take all the rest
    # This ties a trace to its run, so one that was cut short is not among the known.
    for trace_id, trace in new.items():
        tracing.start_trace(_info(trace_id, trace, experiment_id, run_id))


def _span(trace_id: str, number: int, span: TraceSpan) -> Any:
    from mlflow.entities import Span

    attributes = span.attributes | {
        "mlflow.traceRequestId": trace_id,
        "mlflow.spanType": span.kind,
        "mlflow.spanInputs": span.inputs,
        "mlflow.spanOutputs": span.outputs,
    }
    return Span.from_dict(
        {
            "trace_id": trace_id,
            "span_id": digest(trace_id, number),
            "parent_span_id": None if span.parent is None else digest(trace_id, span.parent),
            "name": span.name,
            "start_time_unix_nano": int(span.started_at * 1e9),
            "end_time_unix_nano": int(span.ended_at * 1e9),
            "status": {"code": "ERROR" if span.error else "OK", "message": span.error or ""},
            "attributes": {k: _text(value) for k, value in attributes.items() if value is not None},
        }
    )


def _info(trace_id: str, trace: Trace, experiment_id: str, run_id: str) -> Any:
    from mlflow.entities import Feedback, TraceInfo, TraceLocation, TraceState

    whole = trace.spans[0]
    return TraceInfo(
        trace_id=trace_id,
        trace_location=TraceLocation.from_experiment_id(experiment_id),
        request_time=int(whole.started_at * 1000),
        execution_duration=int((whole.ended_at - whole.started_at) * 1000),
        state=TraceState.ERROR if whole.error else TraceState.OK,
        request_preview=_text(whole.inputs)[:_PREVIEW_LENGTH],
        response_preview=_text(whole.outputs)[:_PREVIEW_LENGTH],
        trace_metadata={"mlflow.sourceRun": run_id, "mlflow.trace_schema.version": "3"},
        tags=trace.tags | {"mlflow.traceName": whole.name},
        assessments=[] if trace.reward is None else [Feedback("reward", trace.reward)],
    )


def _text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
