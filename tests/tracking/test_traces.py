"""Rollouts as traces."""

import shutil

import etude
from etude.schema.records import Span, Status
from etude.schema.transcripts import Transcript
from etude.tracking.connection import connect
from etude.tracking.traces import log_traces, to_trace
from tests.support.records import make_call, make_rollout


def test_sampled_rollouts_have_their_calls_spans_and_reward(nights, store):
    v0, v1 = store.runs(store.runs()[1])
    before, after = (
        {t.info.tags["task_id"] for t in store.traces(run) if t.info.tags["split"] == "val"}
        for run in (v0, v1)
    )
    assert len(before) == 3 and before == after
    rollouts = etude.load("v1", project=nights.root).rollouts.set_index("rollout_id")
    trained = [trace for trace in store.traces(v1) if trace.info.tags["split"] == "train"]
    assert sorted(trace.info.assessments[0].value for trace in trained) == [0, 1]
    for trace in trained:
        assert trace.info.assessments[0].value == rollouts.reward[trace.info.tags["rollout_id"]]
        spans = {span.name: span for span in trace.data.spans}
        whole, call = spans["v0 on a train task"], spans["policy"]
        assert call.inputs["messages"] == [{"role": "user", "content": whole.inputs["question"]}]
        assert call.outputs["choices"][0]["message"]["content"] == whole.outputs["reply"]
        assert call.parent_id == spans["look up"].parent_id == whole.span_id


def test_a_tool_call_has_its_result_and_odd_text_gets_through(tmp_path, empty_store):
    question = {"role": "user", "content": "2+2? \0 \ud800"}
    use = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2}'}}
    asked = {"role": "assistant", "content": None, "tool_calls": [use]}
    result = {"role": "tool", "tool_call_id": "c1", "content": "4"}
    later = {"started_at": 3.0, "ended_at": 4.0}
    calls = [
        make_call("r", 0, [], [], messages=[question], response=asked),
        make_call("r", 1, [], [], messages=[question, asked, result], **later),
    ]
    spans = [
        Span("r", 1, 0, "span", "inner", {"error": "no route"}, 1.6, 1.7, "b", "a"),
        Span("r", 1, 1, "span", "outer", {}, 1.5, 2.0, "a"),
    ]
    rollout = make_rollout("r", status=Status.ERRORED, error="down", started_at=0.0, ended_at=5.0)
    client = connect(f"sqlite:///{shutil.copy(empty_store, tmp_path)}")
    experiment = client.create_experiment("traces", (tmp_path / "artifacts").as_uri())
    run_id = client.create_run(experiment).info.run_id
    for _ in range(2):
        log_traces(client, experiment, run_id, [to_trace(Transcript(rollout, calls, spans))])
    [trace] = client.search_traces(locations=[experiment], run_id=run_id)
    assert (trace.info.state, trace.info.assessments) == ("ERROR", [])
    [tool] = trace.search_spans(span_type="TOOL")
    assert (tool.name, tool.inputs, tool.outputs) == ("add", '{"a": 2}', "4")
    assert (tool.start_time_ns, tool.end_time_ns) == (1e9, 3e9)
    assert trace.search_spans(span_type="CHAT_MODEL")[1].inputs == {"messages": [result]}
    [inner], [outer] = (trace.search_spans(name=name) for name in ("inner", "outer"))
    assert (inner.parent_id, inner.status.description) == (outer.span_id, "no route")


def test_a_long_rollout_keeps_its_ends_and_stays_small():
    calls = [
        make_call(
            "r",
            turn,
            [],
            [],
            messages=[{"role": "user", "content": f"{turn} " + "x" * 50_000}],
            response={"role": "assistant", "content": str(turn)},
            started_at=float(turn),
        )
        for turn in range(300)
    ]
    trace = to_trace(Transcript(make_rollout("r", 1.0), calls, []))
    assert len(trace.model_dump_json()) < 30_000
    assert (trace.spans[1].started_at, trace.spans[-1].started_at) == (0, 299)
    assert trace.spans[0].attributes["spans_left_out"] == 300 - len(trace.spans[1:])
