"""Traces from OpenTelemetry, MLflow and Langfuse become calls, and their scores feedback."""

import json

import httpx2
import pandas as pd
import pytest
from google.protobuf.json_format import MessageToDict
from openai import OpenAI
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from etude.config.settings import TrafficSettings
from etude.importing.entries import Reason
from etude.importing.scores import Scale
from etude.production.freezing import present_cut
from etude.schema.layout import Project
from etude.schema.queries import tool_call
from etude.traffic.counts import tallies
from etude.traffic.episodes import read_episodes
from etude.traffic.erasure import compact, erase
from tests.support.episodes import users_in

ASK, SAID = {"role": "user", "content": "Dim it"}, {"role": "assistant", "content": "Done."}
TOOL = {"type": "function", "function": {"name": "dim", "parameters": {"type": "object"}}}
USE = {"role": "assistant", "content": None, "tool_calls": [tool_call("c1", "dim", '{"to": 3}')]}
RESULT = {"role": "tool", "content": "ok", "tool_call_id": "c1"}


def test_opentelemetry_spans_and_their_evaluations(site):
    def parts(role, **part):
        return {"role": role, "parts": [part]}

    asked = [
        parts("user", type="text", content="Dim it"),
        parts("assistant", type="tool_call", id="c1", name="dim", arguments={"to": 3}),
        parts("tool", type="tool_call_response", id="c1", response="ok"),
    ]
    said = parts("assistant", type="text", content="Done.") | {"finish_reason": "stop"}
    chat = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "big",
        "gen_ai.request.temperature": 0.0,
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "Be brief."}]),
        "gen_ai.tool.definitions": json.dumps([{"type": "function", **TOOL["function"]}]),
    }
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("shop")
    whose = {"user.id": "ada", "gen_ai.conversation.id": "s"}
    with tracer.start_as_current_span("agent", attributes=whose):
        for name, seen, reply in [("first", asked[:1], asked[1]), ("last", asked, said)]:
            texts = {"gen_ai.input.messages": json.dumps(seen), "gen_ai.response.id": name}
            texts["gen_ai.output.messages"] = json.dumps([reply])
            with tracer.start_as_current_span("chat", attributes=chat | texts) as span:
                result = {"gen_ai.evaluation.name": "thumb", "gen_ai.evaluation.score.value": 1}
                span.add_event("gen_ai.evaluation.result" if name == "last" else "other", result)
        tracer.start_span("chat", attributes=chat).end()
    lines = [MessageToDict(encode_spans([span])) for span in exporter.get_finished_spans()]
    label = {"name": "thumb", "score.label": "down"}
    about = {f"gen_ai.evaluation.{k}": v for k, v in label.items()} | {
        "gen_ai.response.id": "first"
    }
    attributes = [{"key": key, "value": {"stringValue": text}} for key, text in about.items()]
    record = {"eventName": "gen_ai.evaluation.result", "attributes": attributes}
    events = {"resourceLogs": [{"scopeLogs": [{"logRecords": [record]}]}]}
    files = site.file(json.dumps(events, indent=2), suffix=".json"), site.file(*lines)

    summary = site.take(*files, score="thumb")

    assert summary.left == {Reason.NO_CONTENT: 1, Reason.NOT_A_CALL: 1}
    first, last = site.calls
    assert last.call.messages == [{"role": "system", "content": "Be brief."}, ASK, USE, RESULT]
    assert (first.call.response, last.call.response, last.call.tools) == (USE, SAID, [TOOL])
    assert (last.user, last.session, last.version) == ("ada", "s", "imported:big")
    assert (last.call.temperature, site.scores) == (0, {"first": 0, "last": 1})
    assert all(said.is_by_model for said in site.feedback)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """The table of MLflow's own traces: an agent that calls a model, and a plain function."""
    import mlflow
    from mlflow.entities import AssessmentSource, MlflowExperimentLocation

    choice = {"index": 0, "message": SAID, "finish_reason": "stop"}
    body = {"id": "chatcmpl-1", "object": "chat.completion", "model": "big", "choices": [choice]}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=body | {"created": 1}))
    client = OpenAI(api_key="k", http_client=httpx2.Client(transport=transport))

    @mlflow.trace
    def agent(question):
        about = {"mlflow.trace.user": "ada", "mlflow.trace.session": "s"}
        mlflow.update_current_trace(metadata=about, tags={"plan": "pro"})
        client.chat.completions.create(model="big", messages=[ASK], tools=[TOOL])

    before = mlflow.get_tracking_uri()
    folder = tmp_path_factory.mktemp("mlflow")
    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    mlflow.openai.autolog()
    try:
        experiment = mlflow.create_experiment("shop", artifact_location=folder.as_uri())
        mlflow.tracing.set_destination(MlflowExperimentLocation(experiment))
        agent("Dim it")
        mlflow.flush_trace_async_logging()
        trace = {"trace_id": mlflow.get_last_active_trace_id()}
        wrong = mlflow.log_feedback(**trace, name="thumb", value=True)
        mlflow.override_feedback(**trace, assessment_id=wrong.assessment_id, value=False)
        mlflow.log_expectation(**trace, name="expected_response", value="Dimmed.")
        judge = AssessmentSource("LLM_JUDGE", "big")
        mlflow.log_feedback(**trace, name="relevance", value="yes", source=judge)
        mlflow.trace(lambda question: "Hello")("Hi")
        mlflow.flush_trace_async_logging()
        return mlflow.search_traces(locations=[experiment], order_by=["timestamp ASC"])
    finally:
        mlflow.openai.autolog(disable=True)
        mlflow.tracing.reset()
        mlflow.set_tracking_uri(before)


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_mlflow_traces_and_their_assessments(site, traced, form):
    path = site.file(*(traced["trace"] if form == "jsonl" else []), suffix=f".{form}")
    if form == "csv":
        traced.to_csv(path, index=False)
    assert site.take(path).left == {Reason.REPLACED: 1, Reason.MODEL_LABELLED: 1}
    served, plain = site.calls
    assert (served.call.messages, served.call.response, served.call.tools) == ([ASK], SAID, [TOOL])
    assert (served.user, served.session, served.metadata) == ("ada", "s", {"plan": "pro"})
    assert (plain.call.messages[0]["content"], plain.call.response["content"]) == ("Hi", "Hello")
    assert site.scores == {"chatcmpl-1": 0}
    assert [f.correction["content"] for f in site.feedback if f.correction] == ["Dimmed."]


def generation(name, trace, asked, said, second=0):
    times = {"start_time": f"2026-01-15 12:00:0{second}.000000", "level": "DEFAULT"}
    texts = {"input": json.dumps(asked), "output": json.dumps(said), "provided_model_name": "big"}
    return {"id": name, "trace_id": trace, "type": "GENERATION", **times, **texts}


def score(trace, name, value, kind="NUMERIC", source="API"):
    about = {"id": f"{trace}-{name}", "trace_id": trace, "observation_id": None, "source": source}
    return about | {"name": name, "value": value, "data_type": kind}


@pytest.mark.parametrize("form", ["jsonl", "csv", "page"])
def test_langfuse_observations_traces_and_scores(site, form):
    def saved(*rows):
        if form == "csv":
            return site.table(pd.DataFrame(rows).to_csv(index=False))
        return site.file(*rows if form == "jsonl" else [{"data": rows, "meta": {"page": 1}}])

    observations = saved(
        generation("o2", "t1", {"messages": [ASK, USE, RESULT], "tools": [TOOL]}, SAID, 1),
        generation("o1", "t1", [ASK, {"role": "tool", "content": TOOL}], USE),
        generation("o3", "t2", [ASK], {"level": 3}),
        generation("o4", "t2", {"k": 3}, []) | {"type": "SPAN"},
    )
    trace = {
        "id": "t1",
        "user_id": "ada",
        "bookmarked": False,
        "input": "Dim it",
        "output": "Done.",
    }
    scores = saved(score("t1", "thumb", 0, "BOOLEAN"), score("t2", "thumb", 1, "BOOLEAN"))
    summary = site.take(scores, observations, saved(trace))
    assert summary.left == {Reason.NOT_A_CALL: 2}
    last, first, other = site.calls
    assert (first.call.messages, first.call.tools, first.call.response) == ([ASK], [TOOL], USE)
    assert (last.call.messages, last.call.response) == ([ASK, USE, RESULT], SAID)
    assert (first.user, last.user, other.user) == ("ada", "ada", None)
    assert json.loads(other.call.response["content"]) == {"level": 3}
    assert site.scores == {"t1": 0, "o3": 1}


def test_scores_of_several_names_do_not_mix(site):
    site.take(site.file(generation("o", "t", [ASK], SAID)))
    scores = site.file(score("t", "helpfulness", 0.5), score("t", "toxicity", 0.75))
    assert site.take(scores).left == {Reason.NEEDS_NAME: 2}
    assert Reason.NEEDS_SCALE in site.take(scores, score="toxicity").left
    assert not site.scores
    assert site.take(scores, score="toxicity", scale=Scale(1, 0)).left == {Reason.OTHER_SCORE: 1}
    assert site.scores == {"o": 0.25}


def test_a_models_score_trains_but_is_no_evidence_and_yields_to_a_persons(site):
    [trained], [held_out] = users_in("train", 1), users_in("test", 1)
    traces = {"one": trained, "two calls": trained, "held out": held_out, "both": trained}
    rows = [generation(t * 2, t, [ASK], SAID) | {"user_id": user} for t, user in traces.items()]
    rows += [generation("second", "two calls", [ASK], SAID, 1) | {"user_id": trained}]
    rows += [score("both", "quality", 1)]
    rows += [score(trace, "quality", 0.25, source="EVAL") for trace in traces]
    assert site.take(path := site.file(*rows), score="quality").feedback == 5
    assert site.take(path, score="quality").feedback == 0
    cut, found = present_cut(Project(site.root), TrafficSettings(wait_hours=0))
    with site.log() as log:
        labels = [(e.session, e.score, e.labelled_by) for e in read_episodes(log, cut, {})]
        [tally] = tallies(log).values()
    assert sorted(labels) == [
        ("both", 1, "people"),
        ("held out", None, None),
        ("one", 0.25, "model"),
        *[("two calls", 0.25, "model")] * 2,
    ]
    assert (sum(found.rated.values()), tally.rated, tally.score) == (1, 1, 1)


def test_an_erasure_takes_the_ids_that_a_persons_calls_had_elsewhere(site):
    site.take(site.file(generation("SECRET-1", "t", [ASK], SAID) | {"user_id": "Zoe\u0308"}))
    with site.log() as log:
        assert erase(log, "Zo\xeb").calls == 1
        compact(log)
    assert b"SECRET" not in site.stored_bytes()
